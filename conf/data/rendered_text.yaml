# Made-up words on varied backgrounds, for text detection; needs no download
name: rendered_text
scenes: 1000
height: 96
width: 192
test_fraction: 0.2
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
