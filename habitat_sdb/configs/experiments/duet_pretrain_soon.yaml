# DUET's pretraining on SOON at the paper's size.
defaults:
  - duet_pretrain_r2r
  - override benchmark: soon
  - _self_

policy:
  max_objects: 100
train:
  batch_size: 32
  iterations: 40000
