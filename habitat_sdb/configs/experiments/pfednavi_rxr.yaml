# pFedNavi over EnvDrop on English RxR at the paper's size.
defaults:
  - envdrop_rxr
  - _self_

trainer: federated
federated:
  rounds: 910
