# DUET + SDB in generated houses: no data, no downloads, minutes on two cores.
defaults:
  - habitat_sdb_schema
  - benchmark: demo
  - vision: demo
  - policy: duet
  - optional preset: ${policy}_demo
  - _self_

sdb:
  rank: 8
  heads: 2
  feedforward_ratio: 2
