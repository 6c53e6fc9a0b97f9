# DUET + SDB on real R2R episodes in stand-in houses, sized for a CPU.
defaults:
  - habitat_sdb_schema
  - benchmark: r2r
  - vision: stand_ins_small
  - policy: duet
  - optional preset: ${policy}_small
  - _self_

sdb:
  rank: 8
  heads: 2
  feedforward_ratio: 2
