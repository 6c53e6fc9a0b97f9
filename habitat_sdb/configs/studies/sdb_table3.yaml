about: 'SDB''s Table III: SOON.'
metrics: [tl, osr, sr, spl]
splits: [val_unseen_house]
backbone: duet_pretrain_soon
arms:
  - name: DUET
    experiment: duet_soon
    paper:
      val_unseen_house: [36.2, 50.91, 36.28, 22.58]
  - name: DUET + SDB
    experiment: duet_sdb_soon
    paper:
      val_unseen_house: [30.95, 47.2, 35.84, 25.0]
