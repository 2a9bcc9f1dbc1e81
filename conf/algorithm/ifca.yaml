# Several models; each client trains the one that fits its data best
name: ifca
clusters: 4
