# @package _global_
# A recommender whose user vectors stay on the clients; `python tables.py` writes the table
defaults:
  - override /data: csv
  - override /model: recommender
  - override /algorithm: fedper
  - override /task: regression

data:
  path: ratings.csv
  client: user
  ids: item
  label: stars
local:
  batch_size: 8
  lr: 0.2
