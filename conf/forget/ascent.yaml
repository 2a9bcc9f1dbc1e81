# The leavers climb their loss, and the others train on (Halimi et al., 2022)
name: ascent
clients: ???
lr: 0.01
epochs: 5
distance: 2.2
