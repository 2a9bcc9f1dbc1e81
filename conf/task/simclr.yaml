# Two views of a sample agree, and differ from the rest of the batch (Chen et al., 2020)
name: simclr
temperature: 0.1
head: null
width: 512
layers: 2
augment: [resized_crop, flip, jitter, grey, blur]
neighbours: 20
bank: 10000
