# GOAT on REVERIE at the paper's size.
# The paper also has train.init= its pretraining, and benchmark.augmented=REVERIE_aug_train_enc.json.
defaults:
  - duet_r2r
  - override benchmark: reverie
  - override vision: clip_b16
  - override policy: goat
  - _self_

vision:
  object_names: category_mapping.tsv
policy:
  max_tokens: 80
  feature_dropout: 0.6
train:
  iterations: 100000
