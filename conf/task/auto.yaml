# The task that the data implies
name: auto
