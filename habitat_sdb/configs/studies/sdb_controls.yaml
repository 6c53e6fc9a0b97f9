about: SDB against its controls. K = 1 has the module's capacity with nothing to choose from, and the longer DUET has about the time of K = 3.
metrics: [tl, osr, sr, spl]
at_scale:
  stand_ins: [backbone.train.iterations=2000, backbone.train.sample_weight=0, train.iterations=200]
# The factors are K = 3's processor time for an iteration over DUET's, at the scale stand_ins on one CPU core.
arms:
  - &reverie
    name: DUET
    group: REVERIE
    experiment: duet_sdb_reverie
    backbone: duet_pretrain_reverie
    settings: [sdb.hypotheses=0]
  - {<<: *reverie, name: K = 1, settings: [sdb.hypotheses=1]}
  - {<<: *reverie, name: K = 3, settings: [sdb.hypotheses=3]}
  - {<<: *reverie, name: "K = 3, our late form", settings: [sdb.hypotheses=3, sdb.form=late]}
  - {<<: *reverie, name: DUET for as long as K = 3, iterations_factor: 2.2}
  - &r2r
    name: DUET
    group: R2R
    experiment: duet_sdb_r2r
    backbone: duet_pretrain_r2r
    settings: [sdb.hypotheses=0]
  - {<<: *r2r, name: K = 1, settings: [sdb.hypotheses=1]}
  - {<<: *r2r, name: K = 3, settings: [sdb.hypotheses=3]}
  - {<<: *r2r, name: "K = 3, our late form", settings: [sdb.hypotheses=3, sdb.form=late]}
  - {<<: *r2r, name: DUET for as long as K = 3, iterations_factor: 2.8}
