# @package _global_
# Self-supervised training on Fashion-MNIST, small enough for two cores; add algorithm=simsiam or fedgc
defaults:
  - override /algorithm: simclr
  - override /data: fashion_mnist
  - override /partition: dirichlet
  - override /model: resnet18
  - override /task: simclr
  - override /schedule: cosine

rounds: 10
data:
  normalize: true
partition:
  clients: 4
  alpha: 0.5
model:
  width: 8
task:
  width: 256
local:
  steps: 40
  batch_size: 32
  lr: 0.05
  momentum: 0.9
  weight_decay: 0.0001
eval:
  every: 0
