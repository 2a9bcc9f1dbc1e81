# Cross-entropy of the token after each
name: next_token
loss: null
