# Personal models, tied to the global one by a Moreau envelope
name: pfedme
mu: 15.0
personal_lr: 0.01
personal_steps: 5
