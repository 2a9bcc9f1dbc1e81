# Buffered asynchronous training on the virtual clock (Nguyen et al., 2022)
name: fedbuff
buffer: 10
staleness: 0.5
