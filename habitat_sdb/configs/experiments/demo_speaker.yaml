# EnvDrop's speaker in generated houses.
defaults:
  - demo_pfednavi
  - _self_

trainer: speaker
speaker:
  width: 64
  word_width: 32
  angle_width: 16
  dropout: 0.0
  feature_dropout: 0.1
  max_tokens: 40
train:
  iterations: 600
  batch_size: 32
  sample_weight: 0
  validate_every: 300
