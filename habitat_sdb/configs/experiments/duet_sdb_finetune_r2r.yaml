# SDB as its paper trains it, from the default folder of duet_pretrain_r2r. Its baseline is sdb.hypotheses=0.
defaults:
  - duet_sdb_r2r
  - _self_

train:
  init: runs/duet_pretrain_r2r
