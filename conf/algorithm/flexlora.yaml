# LoRA with unlike ranks: each client gets a truncated SVD of the mean product
name: flexlora
ranks: null
scale: by_rank
