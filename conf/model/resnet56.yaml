# ResNet-56 for small images
name: resnet56
width: 16
norm: batch
groups: 2
