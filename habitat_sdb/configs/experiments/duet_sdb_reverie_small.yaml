# DUET + SDB on real REVERIE episodes in stand-in houses, sized for a CPU.
defaults:
  - duet_sdb_r2r_small
  - override benchmark: reverie
  - _self_
