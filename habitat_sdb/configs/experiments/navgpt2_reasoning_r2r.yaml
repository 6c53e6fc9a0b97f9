# NavGPT-2's first stage: 20 passes over 10,000 examples.
defaults:
  - navgpt2_r2r
  - _self_

trainer: reasoning
reasoning:
  train: NavGPT_train_v1.json
  validation: NavGPT_val_v1.json
train:
  iterations: 25000
  batch_size: 8
  sample_weight: 0
  schedule: cosine
  warmup: 1000
  weight_decay: 0.05
  validate_every: 1250
