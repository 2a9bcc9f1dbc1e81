# The data's own clients if it has any and no number is given, and otherwise iid
name: auto
clients: null
seed: null
unseen: 0.0
