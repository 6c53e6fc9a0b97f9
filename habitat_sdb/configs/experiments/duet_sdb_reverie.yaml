# DUET + SDB on REVERIE at the paper's size.
defaults:
  - duet_sdb_r2r
  - override benchmark: reverie
  - _self_
