# LoRA with unlike ranks: new adapters each round, whose mean product is merged into the base
name: flora
ranks: null
scale: same
