# The same run without some clients; see fedstack forget
name: retrain
clients: ???
