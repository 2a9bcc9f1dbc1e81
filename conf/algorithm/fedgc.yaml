# SimCLR, and a step with the other clients' embeddings as negatives
name: fedgc
local_ratio: 1.0
global_ratio: 5.0
