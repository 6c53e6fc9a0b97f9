# ScaleVLN's fine-tuning with CLIP ViT-B/16: R2R, and generated episodes in Matterport3D, HM3D and Gibson.
# The paper starts from its pretraining: give train.init= a run of duet_scalevln_pretrain_r2r, or the released file.
defaults:
  - duet_r2r
  - override vision: clip_b16
  - _self_

benchmark:
  mix:
    generated:
      split: R2R_scalevln_ft_aug_enc.json
      ratio: 9
      houses: mixed
      source: clip_vit-b16_mp3d_hm3d_gibson.hdf5
vision:
  source: clip_vit-b16_mp3d_original.hdf5
  projected: true
train:
  batch_size: 16
  teacher_weight: 0.15
  validate_every: 500
