# Direct preference optimisation, on chosen and rejected answers
name: dpo
beta: 0.1
