# @package _global_
# A pretrained text encoder with LoRA adapters and a new head; give data.path, with the columns text and label
defaults:
  - override /data: huggingface
  - override /model: custom
  - override /partition: dirichlet

rounds: 8
clients_per_round: 5
data:
  text: text
  label: label
  tokenizer: ${model.model.pretrained_model_name_or_path}
  length: 48
partition:
  clients: 10
  alpha: 1.0
model:
  _target_: peft.get_peft_model
  model:
    _target_: transformers.AutoModelForSequenceClassification.from_pretrained
    pretrained_model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
    num_labels: 4
  peft_config:
    _target_: peft.LoraConfig
    task_type: SEQ_CLS
    r: 8
    lora_alpha: 16
    target_modules: [query, value]
local:
  batch_size: 16
  optimizer: adamw
  lr: 0.002
eval:
  every: 0
