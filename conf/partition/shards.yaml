# Label skew: a few shards of the label-sorted data for each client
name: shards
clients: 100
per_client: 2
seed: null
unseen: 0.0
held_out: null
label_noise: 0.0
noise_kind: symmetric
unlabelled: 0.0
unlabelled_by: rows
