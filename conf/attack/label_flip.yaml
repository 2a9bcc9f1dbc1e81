# Some clients train on class C - 1 - y
name: label_flip
fraction: 0.2
outsiders: false
