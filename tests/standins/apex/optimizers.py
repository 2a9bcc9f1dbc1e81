"""Apex's own fused optimisers, which work only under amp at O1 or O2."""

from torch_npu import optim


class _UnderAmp:
    def zero_grad(self):
        super().zero_grad()

    def step(self):
        if getattr(self, "_amp_stash", None) is None or self._amp_stash.opt_level == "O0":
            raise RuntimeError(f"apex.optimizers.{type(self).__name__} should be used with AMP.")
        if not self._amp_stash.param_states_are_combined_by_group:
            self._gather()
            self._amp_stash.param_states_are_combined_by_group = True
        super().step()


class NpuFusedSGD(_UnderAmp, optim.NpuFusedSGD):
    pass


class NpuFusedAdam(_UnderAmp, optim.NpuFusedAdam):
    pass


class NpuFusedAdamW(_UnderAmp, optim.NpuFusedAdamW):
    pass
