# @package _global_
# Two parties hold the upper and the lower half of each digit; needs no download
defaults:
  - override /algorithm: vertical

rounds: 30
