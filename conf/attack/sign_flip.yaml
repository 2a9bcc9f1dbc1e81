# Some clients send minus their update, times a scale
name: sign_flip
fraction: 0.2
outsiders: false
scale: 1.0
