# FedVLN's CLIP features: 512 wide, projected and not normalised.
source: auto
encoder: vit_base_patch32_clip_quickgelu_224.openai
crop: 1.0
projected: true
