# DUET on R2R at the paper's size.
# The paper starts from its pretraining: give train.init=.
defaults:
  - habitat_sdb_schema
  - benchmark: r2r
  - vision: vit_b16
  - policy: duet
  - optional preset: ${policy}_paper
  - _self_

sdb:
  hypotheses: 0
