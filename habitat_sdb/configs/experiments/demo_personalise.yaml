# Gives each training house a copy of the trained demo, fine-tuned there at a tenth of its rate.
defaults:
  - demo
  - _self_

trainer: federated
federated:
  method: alone
  rounds: 1
  participation: 1.0
  local_epochs: 4
train:
  init: runs/demo
  lr: 2.0e-4
