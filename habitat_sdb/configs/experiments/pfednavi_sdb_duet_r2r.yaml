# pFedNavi over DUET wrapped in SDB.
defaults:
  - duet_sdb_r2r
  - _self_

trainer: federated
