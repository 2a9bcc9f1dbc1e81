"""A pretrained language model with LoRA adapters (Hu et al., arXiv 2106.09685). Needs the `lora` extra.

The base is frozen, so it exists once in each process, and only the adapters are trained, kept and sent.
"""

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def build(base, rank=4):
    model = AutoModelForCausalLM.from_pretrained(base, use_cache=False).float()
    adapters = LoraConfig(r=rank, lora_alpha=4 * rank, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(model, adapters)
