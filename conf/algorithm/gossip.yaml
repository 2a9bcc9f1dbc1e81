# No server: clients train, and then mix with their neighbours
name: gossip
topology: ring
edge_chance: null
