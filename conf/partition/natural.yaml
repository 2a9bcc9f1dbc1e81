# The data's own client ids
name: natural
seed: null
unseen: 0.0
held_out: null
label_noise: 0.0
noise_kind: symmetric
unlabelled: 0.0
unlabelled_by: rows
