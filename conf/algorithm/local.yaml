# The baseline: each client trains alone
name: local
