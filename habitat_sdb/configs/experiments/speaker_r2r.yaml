# EnvDrop's speaker on R2R at the paper's size.
defaults:
  - envdrop_r2r
  - _self_

trainer: speaker
train:
  optimiser: adamw
  sample_weight: 0
