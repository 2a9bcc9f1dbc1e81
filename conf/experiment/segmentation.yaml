# @package _global_
# A small U-Net on made-up shapes, trained by 4 clients; needs no download
defaults:
  - override /data: shapes
  - override /model: unet
  - override /schedule: cosine

rounds: 10
data:
  augment: [flip]
partition:
  clients: 4
model:
  width: 8
local:
  batch_size: 8
  lr: 0.25
  momentum: 0.9
