about: 'SDB''s Table II: R2R.'
metrics: [tl, ne, sr, spl]
backbone: duet_pretrain_r2r
arms:
  - name: DUET
    experiment: duet_sdb_r2r
    settings: [sdb.hypotheses=0]
    paper:
      val_unseen: [13.94, 3.31, 72.0, 60.0]
  - name: DUET + SDB
    experiment: duet_sdb_r2r
    paper:
      val_unseen: [13.49, 3.26, 72.0, 62.0]
