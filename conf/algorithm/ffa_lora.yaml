# LoRA with A frozen, so that the mean of the B is exact
name: ffa_lora
