# pFedNavi on real R2R episodes in stand-in houses, all 61 as clients, sized for a CPU.
defaults:
  - habitat_sdb_schema
  - benchmark: r2r
  - vision: stand_ins_small
  - policy: envdrop
  - optional preset: ${policy}_small
  - _self_

trainer: federated
federated:
  rounds: 30
  local_epochs: 2
  finetune_epochs: 1
  validate_every: 10
  checkpoint_every: 10
  target_loss: 5.0
sdb:
  hypotheses: 0
  rank: 8
  heads: 2
  feedforward_ratio: 2
