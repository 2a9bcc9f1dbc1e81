# The data's own client ids
name: natural
seed: null
