# FedVLN in the setting of demo_pfednavi.
defaults:
  - demo_pfednavi
  - _self_

federated:
  method: fedvln
