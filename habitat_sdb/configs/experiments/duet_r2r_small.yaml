# DUET on real R2R episodes in stand-in houses, trained for long, as a backbone to fine-tune.
# Only the last iteration is validated, so no split chooses the checkpoint.
defaults:
  - duet_sdb_r2r_small
  - _self_

sdb:
  hypotheses: 0
train:
  iterations: 6000
  schedule: linear
  validate_every: 1000000
