# Autocast to bfloat16
name: bf16
