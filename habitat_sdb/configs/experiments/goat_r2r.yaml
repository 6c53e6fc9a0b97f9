# GOAT on R2R at the paper's size.
# The paper also has train.init= its pretraining, and benchmark.augmented=prevalent_aug_train_enc.json.
defaults:
  - duet_r2r
  - override vision: clip_b16
  - override policy: goat
  - _self_
