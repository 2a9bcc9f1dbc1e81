# Clients with a high loss weigh more
name: qfedavg
q: 1.0
