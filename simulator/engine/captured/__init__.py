"""Training in steps of fixed shapes on tensors that last, which a device can capture once and replay."""
