# DUET on SOON at the paper's size.
defaults:
  - duet_r2r
  - override benchmark: soon
  - _self_

policy:
  max_tokens: 100
  max_steps: 20
  max_objects: 100
train:
  batch_size: 2
