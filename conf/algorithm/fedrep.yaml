# Personal heads, trained before the shared body (Collins et al., 2021)
name: fedrep
head: null
head_epochs: 5
