# The baseline: one model on the pooled data, under DistributedDataParallel
name: centralized
