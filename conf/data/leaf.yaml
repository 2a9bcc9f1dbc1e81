# LEAF's JSON: a file, or a folder with train and test
name: leaf
path: ???
shape: auto
size: 84
length: null
vocabulary: 10000
test_fraction: 0.2
val_fraction: 0.0
server_fraction: 0.0
seed: 0
normalize: false
augment: none
crop_padding: 4
crop_area: 0.5
mixup_alpha: 0.2
public: false
unlabelled: auto
