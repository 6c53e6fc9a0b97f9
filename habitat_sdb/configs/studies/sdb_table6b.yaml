about: 'SDB''s Table VI (B): NavGPT-2 on R2R.'
metrics: [tl, ne, osr, sr, spl]
backbone: navgpt2_reasoning_r2r
arms:
  - name: NavGPT-2
    experiment: navgpt2_r2r
    paper:
      val_seen: [12.44, 2.97, 80.0, 73.0, 65.0]
      val_unseen: [12.81, 3.33, 79.0, 70.0, 59.0]
  - name: NavGPT-2 + SDB
    experiment: navgpt2_sdb_r2r
    paper:
      val_seen: [12.26, 2.92, 81.0, 75.0, 67.0]
      val_unseen: [12.86, 3.3, 79.0, 71.0, 60.0]
