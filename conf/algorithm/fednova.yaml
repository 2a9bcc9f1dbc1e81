# Updates normalised by each client's steps (Wang et al., 2020)
name: fednova
