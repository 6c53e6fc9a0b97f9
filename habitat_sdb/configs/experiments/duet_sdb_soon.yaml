# DUET + SDB on SOON at the paper's size.
defaults:
  - duet_soon
  - _self_

sdb:
  hypotheses: 3
