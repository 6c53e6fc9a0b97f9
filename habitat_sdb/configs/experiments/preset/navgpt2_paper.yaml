# @package _global_
train:
  batch_size: 2
  validate_every: 2500
