# DUET's pretraining on R2R at the paper's size, from LXMERT and with PREVALENT's generated episodes.
defaults:
  - duet_r2r
  - _self_

trainer: pretrain
benchmark:
  mix:
    generated:
      split: R2R_prevalent_aug_train_enc.jsonl
policy:
  bert: model_LXRT.pth
  feature_dropout: 0.0
train:
  iterations: 100000
  batch_size: 64
  lr: 5.0e-5
  beta2: 0.98
  schedule: linear
  warmup: 10000
  max_grad_norm: 5.0
  sample_weight: 0
  validate_every: 2500
