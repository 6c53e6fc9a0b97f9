# GOAT on R2R at the paper's size.
defaults:
  - duet_r2r
  - override vision: clip_b16
  - override policy: goat
  - _self_
