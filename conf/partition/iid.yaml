# A uniform shuffle, in equal sizes
name: iid
clients: 100
seed: null
unseen: 0.0
