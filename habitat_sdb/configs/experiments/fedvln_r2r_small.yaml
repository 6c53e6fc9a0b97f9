# FedVLN in the setting of pfednavi_r2r_small.
defaults:
  - pfednavi_r2r_small
  - _self_

federated:
  method: fedvln
