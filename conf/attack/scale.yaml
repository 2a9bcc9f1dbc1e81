# Some clients send a multiple of their update
name: scale
fraction: 0.2
outsiders: false
scale: 10.0
