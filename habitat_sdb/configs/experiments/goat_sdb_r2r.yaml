# GOAT + SDB on R2R at the paper's size.
defaults:
  - goat_r2r
  - _self_

sdb:
  hypotheses: 3
