# ResNet-20 for small images
name: resnet20
norm: batch
groups: 2
