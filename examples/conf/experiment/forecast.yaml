# @package _global_
# The next day's loads of four sites, from their last two days; `python tables.py` writes the table
defaults:
  - override /data: csv

rounds: 30
data:
  path: loads.csv
  client: site
  label: load
  split_by: time
  window: 48
  horizon: 24
