# Vertical FL: parties hold different columns of the same rows, and the first has the labels
name: vertical
parties: 2
width: null
steps: 1
