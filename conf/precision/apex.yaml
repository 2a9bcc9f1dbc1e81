# apex.amp, in the serial engine and under DDP
name: apex
opt_level: O1
loss_scale: dynamic
