# Clients keep their models, and share only each class's mean features
name: fedproto
alignment: 1.0
head: null
widths: [1.0]
