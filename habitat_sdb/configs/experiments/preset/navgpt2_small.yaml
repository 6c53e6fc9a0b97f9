# @package _global_
policy:
  blip: null
  queries: 2
  qformer_width: 48
  qformer_layers: 1
  language_width: 64
  prompt: "{instruction} {candidate}"
  candidate: ""
  beams: 1
  max_thought_tokens: 12
  tokenizer: google-bert/bert-base-uncased
  max_tokens: 60
  max_steps: 10
  width: 64
  heads: 2
  feedforward_width: 128
  panorama_layers: 1
  cross_layers: 1
  dropout: 0.0
  init: content_first
train:
  iterations: 1500
  batch_size: 16
  lr: 2.0e-3
  schedule: linear
  warmup: 100
  max_grad_norm: 5.0
  teacher_weight: 1.0
  sample_weight: 0.3
  validate_every: 500
