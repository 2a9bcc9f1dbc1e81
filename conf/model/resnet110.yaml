# ResNet-110 for small images
name: resnet110
width: 16
norm: batch
groups: 2
