# Gives each training house a copy of fedvln_r2r_small's global model, fine-tuned there at a tenth of its rate.
defaults:
  - fedvln_r2r_small
  - _self_

trainer: federated
federated:
  method: alone
  rounds: 1
  participation: 1.0
  local_epochs: 4
train:
  init: runs/fedvln_r2r_small
  lr: 2.0e-4
