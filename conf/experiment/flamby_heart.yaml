# @package _global_
# FLamby's logistic regression on heart disease in four hospitals
defaults:
  - override /data: heart
  - override /model: linear
  - override /task: binary

rounds: 15
data:
  normalize: by_client
local:
  steps: 100
  run_on: true
  batch_size: 4
  lr: 0.001
