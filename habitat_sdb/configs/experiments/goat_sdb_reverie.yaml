# GOAT + SDB on REVERIE at the paper's size.
defaults:
  - goat_reverie
  - _self_

sdb:
  hypotheses: 3
