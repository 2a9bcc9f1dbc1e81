# MNIST, from a folder or downloaded
name: mnist
path: null
resplit: null
val_fraction: 0.0
server_fraction: 0.0
seed: 0
normalize: false
augment: none
crop_padding: 4
crop_area: 0.5
mixup_alpha: 0.2
public: true
unlabelled: auto
