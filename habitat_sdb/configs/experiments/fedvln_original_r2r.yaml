# FedVLN with its own paper's server rate.
defaults:
  - fedvln_r2r
  - _self_

federated:
  server_lr: 2
