# pFedNavi over EnvDrop wrapped in SDB.
defaults:
  - pfednavi_r2r
  - _self_

sdb:
  hypotheses: 3
