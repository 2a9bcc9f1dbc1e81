# Clients train the layers up to a cut, and the server those above it
name: splitfed
cut: null
