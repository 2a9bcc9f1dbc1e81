# @package _global_
# A rare outcome at five hospitals; `python sites.py` writes the table
defaults:
  - override /data: csv
  - override /model: custom

data:
  path: sites.csv
  label: outcome
  positive: died
  client: site
  group: patient
  val_fraction: 0.2
model:
  _target_: my_nets.Net
task:
  class_weights: balanced
eval:
  metrics: [auroc, auprc]
early_stop:
  metric: val/auroc
  patience: 5
