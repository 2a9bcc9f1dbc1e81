# The pFedMe paper's Synthetic(0.5, 0.5), number for number, with clients of its own
name: pfedme_synthetic
test_fraction: 0.1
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
