# LoRA with unlike ranks: factors padded with zeros, and averaged by their norms
name: hetlora
ranks: null
weighting: norms
gamma: 1.0
penalty: 0.005
