# The data's own clients if it has any and no number is given, and otherwise iid
name: auto
clients: null
seed: null
unseen: 0.0
held_out: null
label_noise: 0.0
noise_kind: symmetric
unlabelled: 0.0
unlabelled_by: rows
