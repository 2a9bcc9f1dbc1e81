# Row numbers from a JSON file, as fedstack data writes it
name: file
path: ???
seed: null
unseen: 0.0
held_out: null
label_noise: 0.0
noise_kind: symmetric
unlabelled: 0.0
unlabelled_by: rows
