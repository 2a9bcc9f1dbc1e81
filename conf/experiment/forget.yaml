# @package _global_
# One of ten clients plants a backdoor, for fedstack forget to remove; needs no download
defaults:
  - override /attack: backdoor

rounds: 40
partition:
  clients: 10
attack:
  fraction: 0.1
local:
  epochs: 2
  batch_size: 10
  lr: 0.1
