# The bucketing paper's variant of emnist_cnn
name: bucketing_cnn
