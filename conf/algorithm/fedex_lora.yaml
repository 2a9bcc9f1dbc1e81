# LoRA, with the error of averaging A and B apart added to the frozen weights
name: fedex_lora
