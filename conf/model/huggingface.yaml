# A language model of transformers, by its name on the hub or its folder, with LoRA adapters if wanted
name: huggingface
pretrained: ???
revision: null
lora:
  rank: null
  alpha: null
  dropout: 0.0
  targets: auto
dtype: float32
gradient_checkpointing: false
packing: auto
