# Each view of a sample predicts the other (Chen and He, 2021)
name: simsiam
predictor: 512
head: null
width: 2048
layers: 3
augment: [resized_crop, flip, jitter, grey, blur]
neighbours: 20
bank: 10000
