# ResNet-56 for small images
name: resnet56
norm: batch
groups: 2
