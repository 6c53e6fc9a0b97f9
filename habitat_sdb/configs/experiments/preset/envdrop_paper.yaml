# @package _global_
train:
  objective: actor_critic
  optimiser: rmsprop
  iterations: 80000
  batch_size: 64
  lr: 1.0e-4
  weight_decay: 0
  best_by: sr
# A step reads all its weights however few episodes there are.
eval:
  batch_size: 128
