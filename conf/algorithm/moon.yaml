# A contrastive term between the local, global and previous models (Li et al., 2021)
name: moon
mu: 1.0
temperature: 0.5
head: null
