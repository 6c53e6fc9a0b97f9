# FedVLN in the setting of pfednavi_r2r.
defaults:
  - pfednavi_r2r
  - _self_

federated:
  method: fedvln
