# ResNet-18 for small images
name: resnet18
width: 64
norm: batch
groups: 2
