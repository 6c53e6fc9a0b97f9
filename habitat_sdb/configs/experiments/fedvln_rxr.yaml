# FedVLN in the setting of pfednavi_rxr.
defaults:
  - pfednavi_rxr
  - _self_

federated:
  method: fedvln
