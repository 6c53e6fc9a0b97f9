# DUET on REVERIE at the paper's size.
defaults:
  - duet_r2r
  - override benchmark: reverie
  - _self_
