# @package _global_
# FedGKT on handwritten digits: ResNet-8 clients and a small server; needs no download
defaults:
  - override /algorithm: fedgkt
  - override /data: digits
  - override /partition: dirichlet
  - override /model: resnet8

rounds: 6
algorithm:
  server_blocks: 1
  server_epochs: 2
  server_lr: 0.003
partition:
  clients: 8
  alpha: 0.5
local:
  optimizer: adam
  lr: 0.003
