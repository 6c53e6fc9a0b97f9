about: SDB without each cue and without its regulariser, on REVERIE. The paper gives no figures.
metrics: [tl, osr, sr, spl]
backbone: duet_pretrain_reverie
arms:
  - name: DUET + SDB
    experiment: duet_sdb_reverie
    paper:
      val_seen: [13.83, 70.56, 69.5, 62.07]
      val_unseen: [23.22, 54.25, 50.81, 35.93]
  - name: No alignment
    experiment: duet_sdb_reverie
    settings: ['sdb.cues=[confidence,stability]']
  - name: No confidence
    experiment: duet_sdb_reverie
    settings: ['sdb.cues=[alignment,stability]']
  - name: No stability
    experiment: duet_sdb_reverie
    settings: ['sdb.cues=[alignment,confidence]']
  - name: No regulariser
    experiment: duet_sdb_reverie
    settings: [sdb.regularise=false]
