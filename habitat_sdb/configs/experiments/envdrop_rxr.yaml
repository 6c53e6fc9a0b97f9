# EnvDrop on English RxR, as in FedVLN. The tokenizer also covers Hindi and Telugu.
defaults:
  - envdrop_r2r
  - override benchmark: rxr
  - _self_

benchmark:
  languages: [en]
policy:
  tokenizer: google-bert/bert-base-multilingual-cased
  max_tokens: 160
train:
  iterations: 200000
  teacher_weight: 0.4
