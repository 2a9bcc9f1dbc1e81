# Full precision
name: fp32
