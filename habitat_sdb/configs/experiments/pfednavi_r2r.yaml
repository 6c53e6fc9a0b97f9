# pFedNavi over EnvDrop on R2R at the paper's size.
defaults:
  - envdrop_r2r
  - _self_

trainer: federated
