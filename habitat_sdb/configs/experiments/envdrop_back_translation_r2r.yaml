# EnvDrop's second stage, from the default folders of envdrop_r2r and speaker_r2r.
defaults:
  - envdrop_r2r
  - _self_

policy:
  feature_dropout: 0.4
train:
  init: runs/envdrop_r2r
  iterations: 100000
back_translation:
  speaker: runs/speaker_r2r
