encoder: resnet152.tv_in1k
