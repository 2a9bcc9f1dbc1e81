# The character LSTM of the FedAvg paper
name: char_lstm
embedding: 8
width: 256
layers: 2
