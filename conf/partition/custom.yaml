# A subclass of Partition: partition._target_=my_code.ByBrightness
name: custom
_target_: ???
clients: 100
seed: null
unseen: 0.0
held_out: null
label_noise: 0.0
noise_kind: symmetric
unlabelled: 0.0
unlabelled_by: rows
