# Scene pictures with word boxes, in the layouts of ICDAR 2013 and 2015
name: icdar
path: ???
short_side: 600
long_side: 1000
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
