# NavGPT-2's second stage on R2R at the paper's size.
defaults:
  - duet_r2r
  - override vision: pixels
  - override policy: navgpt2
  - _self_
