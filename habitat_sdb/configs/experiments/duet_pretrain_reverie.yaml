# DUET's pretraining on REVERIE at the paper's size.
defaults:
  - duet_pretrain_r2r
  - override benchmark: reverie
  - _self_

train:
  batch_size: 32
  validate_every: 4000
