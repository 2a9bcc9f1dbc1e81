# Some clients send a multiple of their update
name: scale
fraction: 0.2
scale: 10.0
