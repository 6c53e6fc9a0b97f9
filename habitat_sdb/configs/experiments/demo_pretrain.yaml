# DUET's pretraining in the demo's houses.
defaults:
  - demo
  - _self_

trainer: pretrain
sdb:
  hypotheses: 0
train:
  iterations: 1000
  batch_size: 32
  sample_weight: 0
  validate_every: 250
