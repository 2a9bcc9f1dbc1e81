# A small U-Net, for segmentation
name: unet
width: 16
depth: 2
norm: batch
groups: 8
