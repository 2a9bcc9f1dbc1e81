# @package _global_
# The FedGKT authors' recipe on CIFAR-10: ResNet-8 clients and a ResNet-55 server
defaults:
  - override /algorithm: fedgkt
  - override /data: cifar10
  - override /partition: dirichlet
  - override /model: resnet8

rounds: 200
algorithm:
  server_epochs: 20
  server_batch_size: 256
  server_amsgrad: true
  server_weight_decay: 0.0001
data:
  normalize: true
  augment: [crop, flip]
partition:
  clients: 8
  alpha: 0.5
local:
  batch_size: 256
  optimizer: adam
  amsgrad: true
  lr: 0.001
  weight_decay: 0.0001
