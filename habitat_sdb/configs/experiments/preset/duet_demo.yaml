# @package _global_
policy:
  tokenizer: demo
  bert: null
  max_steps: 7
  width: 48
  heads: 2
  feedforward_width: 96
  text_layers: 1
  panorama_layers: 1
  cross_layers: 1
  dropout: 0.0
  feature_dropout: 0.0
  init: content_first
train:
  iterations: 500
  batch_size: 16
  lr: 2.0e-3
  schedule: linear
  warmup: 30
  max_grad_norm: 5.0
  teacher_weight: 1.0
  sample_weight: 0.3
  validate_every: 250
  log_every: 50
