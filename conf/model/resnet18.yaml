# ResNet-18 for small images
name: resnet18
norm: batch
groups: 2
