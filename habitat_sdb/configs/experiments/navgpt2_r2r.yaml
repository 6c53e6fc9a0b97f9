# NavGPT-2's second stage on R2R at the paper's size.
# The paper also has policy.qformer= its first stage, and benchmark.augmented=prevalent_aug.json.
defaults:
  - duet_r2r
  - override vision: pixels
  - override policy: navgpt2
  - _self_
