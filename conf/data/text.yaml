# A folder with a text file for each client, or a play split by speaker
name: text
path: ???
by: auto
length: 80
tokenizer: null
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
