"""The sets of keys that commands treat specially. A section stands for all its keys."""

# These may name a file, relative to the working directory of a run's first start.
PATHS = ("data.path", "init_weights", "model.pretrained", "partition.path", "system.trace", "algorithm.topology")
# What each setting that a run may decide for itself stands at until then.
OPEN = {"engine": "auto", "pack_size": "auto", "system.partial_work": "auto", "schedule.rounds": None}
# A comma in these is text, also in a sweep.
NEVER_SWEPT = ("run_dir", "label", "note")
# One node may differ from another in these. A file's place may, since its content is compared.
BY_NODE = {"device_list", "nprocs", "data.path", "system.trace", "code_dir", "state_memory"}

# Where and how a run goes; and what changes its rounding.
OPERATIONAL = {"experiment", "run_dir", "resume", "code_dir", "state_memory", "checkpoint", "callbacks", "timeout"}
OPERATIONAL |= {"device", "device_list", "nprocs", "profile", "label", "note", "sweep", "accept_changes"}
NUMERICS = {"threads", "engine", "pack_size", "capture", "kernels", "deterministic", "local.fused"}

FREE_ON_RESUME = OPERATIONAL | {"rounds", "eval", "probe", "early_stop.patience", "data.path", "system.trace"}
FREE_ON_RESUME |= {"model.revision"}  # The hash of its files is compared.
WARNED_ON_RESUME = NUMERICS | {"precision", "precision.loss_scale", "precision.opt_level"}
IGNORED_IN_REPORTS = OPERATIONAL | NUMERICS | {"eval.every", "eval.metrics"}
