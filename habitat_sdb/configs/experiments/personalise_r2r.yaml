# Gives each training house a copy of the trained envdrop_r2r, fine-tuned there at a tenth of its rate.
defaults:
  - envdrop_r2r
  - _self_

trainer: federated
federated:
  method: alone
  rounds: 1
  participation: 1.0
  local_epochs: 4
train:
  init: runs/envdrop_r2r
  lr: 1.0e-5
