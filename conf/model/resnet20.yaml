# ResNet-20 for small images
name: resnet20
width: 16
norm: batch
groups: 2
