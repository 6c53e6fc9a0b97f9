# @package _global_
policy:
  tokenizer: demo
  max_steps: 7
  width: 64
  word_width: 32
  action_width: 16
  angle_width: 16
  dropout: 0.0
  feature_dropout: 0.1
train:
  objective: actor_critic
  optimiser: rmsprop
  iterations: 1500
  batch_size: 16
  lr: 2.0e-3
  weight_decay: 0
  teacher_weight: 1.0
  sample_weight: 0.3
  best_by: sr
  validate_every: 500
