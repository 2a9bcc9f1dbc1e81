# Half a cosine from local.lr down to the floor
name: cosine
floor: 0.0
warmup: 0
rounds: null
