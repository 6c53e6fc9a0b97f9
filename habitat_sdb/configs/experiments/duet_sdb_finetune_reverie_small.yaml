# SDB around the trained duet_reverie_small. Its baseline is sdb.hypotheses=0.
defaults:
  - duet_sdb_finetune_r2r_small
  - override benchmark: reverie
  - _self_

train:
  init: runs/duet_reverie_small
