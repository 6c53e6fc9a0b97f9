# @package _global_
policy:
  max_tokens: 60
  max_steps: 11
  width: 64
  word_width: 32
  action_width: 16
  angle_width: 64
  dropout: 0.2
  feature_dropout: 0.3
train:
  objective: actor_critic
  optimiser: rmsprop
  iterations: 4000
  batch_size: 32
  lr: 2.0e-3
  weight_decay: 0
  teacher_weight: 1.0
  sample_weight: 0.3
  best_by: sr
