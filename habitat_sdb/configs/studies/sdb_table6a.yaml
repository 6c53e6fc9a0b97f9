about: 'SDB''s Table VI (A): GOAT on REVERIE.'
metrics: [sr, spl, rgs, rgspl]
backbone: goat_pretrain_reverie
arms:
  - name: GOAT
    experiment: goat_reverie
    paper:
      val_seen: [78.64, 71.4, 63.74, 57.85]
      val_unseen: [53.37, 36.7, 38.43, 26.09]
  - name: GOAT + SDB
    experiment: goat_sdb_reverie
    paper:
      val_seen: [81.87, 74.67, 65.21, 59.36]
      val_unseen: [54.42, 39.0, 39.11, 27.95]
