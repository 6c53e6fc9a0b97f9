about: 'SDB''s Table IV: the number of hypotheses, on REVERIE. K = 1 is the module''s capacity with nothing to choose from.'
metrics: [tl, osr, sr, spl]
backbone: duet_pretrain_reverie
arms:
  - name: K = 0
    experiment: duet_sdb_reverie
    settings: [sdb.hypotheses=0]
    paper:
      val_seen: [13.86, 73.86, 71.75, 63.94]
      val_unseen: [22.11, 51.07, 46.98, 33.73]
  - name: K = 1
    experiment: duet_sdb_reverie
    settings: [sdb.hypotheses=1]
  - name: K = 2
    experiment: duet_sdb_reverie
    settings: [sdb.hypotheses=2]
    paper:
      val_seen: [13.28, 72.94, 71.54, 64.65]
      val_unseen: [21.46, 53.08, 49.99, 34.76]
  - name: K = 3
    experiment: duet_sdb_reverie
    paper:
      val_seen: [13.83, 70.56, 69.5, 62.07]
      val_unseen: [23.22, 54.25, 50.81, 35.93]
  - name: K = 5
    experiment: duet_sdb_reverie
    settings: [sdb.hypotheses=5]
    paper:
      val_seen: [13.64, 70.63, 68.52, 60.09]
      val_unseen: [21.76, 53.56, 48.85, 34.9]
