"""Training some clients on one device, or one model under DDP. It knows no cohort draw and no message."""
