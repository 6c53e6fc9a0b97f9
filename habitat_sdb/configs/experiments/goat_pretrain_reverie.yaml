# GOAT's pretraining on REVERIE at the paper's size, from METER and with its generated episodes.
defaults:
  - goat_reverie
  - _self_

trainer: pretrain
pretrain:
  tasks: [mlm, sap, cfp, og]
benchmark:
  mix:
    generated:
      split: REVERIE_train_aug_roberta_enc.jsonl
policy:
  bert: meter_clip16_224_roberta_pretrain.ckpt
  feature_dropout: 0.0
train:
  iterations: 200000
  batch_size: 48
  lr: 5.0e-5
  beta2: 0.98
  schedule: linear
  warmup: 10000
  max_grad_norm: 5.0
  sample_weight: 0
  validate_every: 2500
