about: 'SDB''s Table I: REVERIE.'
metrics: [tl, osr, sr, spl]
backbone: duet_pretrain_reverie
arms:
  - name: DUET
    experiment: duet_sdb_reverie
    settings: [sdb.hypotheses=0]
    paper:
      val_seen: [13.86, 73.86, 71.75, 63.94]
      val_unseen: [22.11, 51.07, 46.98, 33.73]
  - name: DUET + SDB
    experiment: duet_sdb_reverie
    paper:
      val_seen: [13.83, 70.56, 69.5, 62.07]
      val_unseen: [23.22, 54.25, 50.81, 35.93]
