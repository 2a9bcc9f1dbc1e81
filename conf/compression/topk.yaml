# The largest entries, with error feedback (Stich et al., 2018)
name: topk
fraction: 0.01
error_feedback: true
