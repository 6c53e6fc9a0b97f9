# DUET's features. Its own weights, orig_in21k_ft_in1k, differ from these; see docs/pictures.md.
source: auto
encoder: vit_base_patch16_224.augreg2_in21k_ft_in1k
crop: 0.9
