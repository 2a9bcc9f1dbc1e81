# Some clients swap their labels at given rounds
name: labels
rounds: ???
fraction: 0.5
pairs: [[0, 1]]
