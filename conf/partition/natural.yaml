# The data's own client ids
name: natural
seed: null
unseen: 0.0
