# DUET on R4R at the paper's size.
defaults:
  - duet_r2r
  - override benchmark: r4r
  - _self_
