# LoRA in which A is averaged, and each client keeps its B
name: fedsa_lora
