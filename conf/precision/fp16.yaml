# Autocast to float16, with a loss scale for each client
name: fp16
loss_scale: dynamic
