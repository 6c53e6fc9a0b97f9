# pFedNavi over EnvDrop in generated houses, a house per client.
defaults:
  - habitat_sdb_schema
  - benchmark: demo
  - vision: demo
  - policy: envdrop
  - optional preset: ${policy}_demo
  - _self_

trainer: federated
federated:
  rounds: 20
  participation: 0.2
  local_epochs: 2
  finetune_epochs: 1
  target_loss: 1.0
sdb:
  hypotheses: 0
  rank: 8
  heads: 2
  feedforward_ratio: 2
