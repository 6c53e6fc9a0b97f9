# The same as duet_r2r_small, on REVERIE.
defaults:
  - duet_r2r_small
  - override benchmark: reverie
  - _self_
