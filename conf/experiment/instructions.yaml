# @package _global_
# Instruction tuning of a small untrained Llama with LoRA, scored by its own answers; needs no download
defaults:
  - override /data: word_games
  - override /model: random_llama

rounds: 30
local:
  optimizer: adamw
  lr: 0.01
  batch_size: 16
eval:
  every: 10
  metrics: [rouge_l, exact_match]
  answer_tokens: 8
