# SDB around the trained duet_r2r_small, by DAgger with the paper's weights. Its baseline is sdb.hypotheses=0.
# Only the last iteration is validated, so no split chooses the checkpoint.
defaults:
  - duet_sdb_r2r_small
  - _self_

train:
  init: runs/duet_r2r_small
  iterations: 600
  lr: 5.0e-4
  warmup: 30
  teacher_weight: 0.2
  sample_weight: 1.0
  validate_every: 1000000
