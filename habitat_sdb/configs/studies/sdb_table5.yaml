about: 'SDB''s Table V: expansion and selection, with NavGPT-2 on R2R.'
metrics: [tl, ne, osr, sr, spl]
splits: [val_seen]
backbone: navgpt2_reasoning_r2r
arms:
  - name: HSG, Stable
    experiment: navgpt2_sdb_r2r
    paper:
      val_seen: [12.26, 2.92, 81.0, 75.0, 67.0]
  - name: HSG, Rand
    experiment: navgpt2_sdb_r2r
    settings: [sdb.selection=random]
    paper:
      val_seen: [11.91, 3.18, 77.0, 71.0, 64.0]
  - name: Noise, Stable
    experiment: navgpt2_sdb_r2r
    settings: [sdb.expansion=noise]
    paper:
      val_seen: [12.64, 3.0, 79.0, 72.0, 64.0]
  - name: Noise, Rand
    experiment: navgpt2_sdb_r2r
    settings: [sdb.expansion=noise, sdb.selection=random]
    paper:
      val_seen: [12.51, 3.0, 80.0, 72.0, 64.0]
