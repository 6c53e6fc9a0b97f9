# NavGPT-2 + SDB on R2R at the paper's size.
defaults:
  - navgpt2_r2r
  - _self_

sdb:
  hypotheses: 3
