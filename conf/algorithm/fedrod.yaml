# A shared model on a balanced loss, under a personal head (Chen and Chao, 2022)
name: fedrod
head: null
