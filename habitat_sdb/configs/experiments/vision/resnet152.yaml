# EnvDrop's features, pooled over the whole frame. Its own weights were Caffe's.
source: auto
encoder: resnet152.tv_in1k
crop: null
