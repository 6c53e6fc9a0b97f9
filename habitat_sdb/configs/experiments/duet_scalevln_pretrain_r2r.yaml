# ScaleVLN's pretraining with CLIP ViT-B/16. One feature file covers all its houses.
defaults:
  - duet_pretrain_r2r
  - override vision: clip_b16
  - _self_

benchmark:
  mix:
    hm3d:
      split: R2R_hm3d_aug_envdrop_generated_enc.jsonl
      houses: hm3d
    gibson:
      split: R2R_gibson_aug_envdrop_generated_enc.jsonl
      houses: gibson
vision:
  source: clip_vit-b16_mp3d_hm3d_gibson.hdf5
  projected: true
pretrain:
  tasks: [mlm, sap]
train:
  iterations: 200000
  batch_size: 128
  validate_every: 10000
