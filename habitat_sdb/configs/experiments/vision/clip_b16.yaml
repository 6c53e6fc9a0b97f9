# GOAT's features: 768 wide, from before CLIP's projection.
source: auto
encoder: vit_base_patch16_clip_quickgelu_224.openai
crop: 1.0
