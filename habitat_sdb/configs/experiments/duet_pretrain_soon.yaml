# DUET's pretraining on SOON at the paper's size, from LXMERT. The paper adds no generated episodes.
defaults:
  - duet_pretrain_r2r
  - override benchmark: soon
  - _self_

benchmark:
  mix:
    generated:
      split: null
policy:
  max_objects: 100
train:
  batch_size: 32
  iterations: 40000
