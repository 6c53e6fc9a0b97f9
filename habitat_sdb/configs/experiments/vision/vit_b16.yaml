# DUET's features. These weights are what `vit_base_patch16_224` meant in the timm that extracted them.
source: auto
encoder: vit_base_patch16_224.orig_in21k_ft_in1k
crop: 0.9
