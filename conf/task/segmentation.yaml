# A class for each pixel: cross-entropy, Dice and IoU
name: segmentation
loss: null
ignore_label: auto
