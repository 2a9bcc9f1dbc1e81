# @package _global_
# Self-supervised training on Fashion-MNIST, small enough for two cores; add algorithm=simsiam or fedgc
defaults:
  - override /algorithm: simclr
  - override /data: fashion_mnist
  - override /partition: dirichlet
  - override /model: resnet20
  - override /task: simclr
  - override /schedule: cosine

rounds: 10
data:
  normalize: true
  val_fraction: 0.1
partition:
  clients: 4
  alpha: 0.5
model:
  width: 8
task:
  width: 256
  temperature: 0.2
local:
  steps: 25
  optimizer: adam
  lr: 0.002
  weight_decay: 0.0001
eval:
  every: 0
probe:
  epochs: 15
  lr: 0.1
