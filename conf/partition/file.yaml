# Row numbers from a JSON file, as fedstack data writes it
name: file
path: ???
seed: null
unseen: 0.0
