# @package _global_
train:
  iterations: 150000
  batch_size: 12
  lr: 2.0e-5
