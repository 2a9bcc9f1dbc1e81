# @package _global_
# FedGC on handwritten digits, and a linear probe; needs no download
defaults:
  - override /algorithm: fedgc
  - override /data: digits
  - override /partition: dirichlet
  - override /model: fedpac_cnn
  - override /task: simclr
  - override /schedule: cosine

rounds: 30
partition:
  clients: 5
  alpha: 0.5
task:
  width: 128
  temperature: 0.2
  augment: [resized_crop, jitter, blur]
local:
  batch_size: 64
  lr: 0.1
  momentum: 0.9
  weight_decay: 0.0001
eval:
  every: 5
