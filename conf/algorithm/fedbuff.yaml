# Buffered asynchronous training on the virtual clock (Nguyen et al., 2022)
name: fedbuff
buffer: auto
staleness: 0.5
