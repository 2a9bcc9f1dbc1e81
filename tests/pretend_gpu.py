"""The CUDA platform's own code on the CPU, with the streams and graphs of pretend_streams.py."""

import pretend_streams
import torch

from simulator.runtime.platforms import PLATFORMS, Cuda, Platform


class PretendGpu(Cuda):
    kind, backend, variable = "cpu", "gloo", ""
    _api = pretend_streams
    claim, name, has_bf16, keeps = Platform.claim, Platform.name, Platform.has_bf16, Platform.keeps
    set_deterministic = Platform.set_deterministic

    def upload(self, tensor, device):
        return tensor.clone(memory_format=torch.contiguous_format)

    def download(self, tensor):
        return pretend_streams.download(tensor)


def install(is_wanted, group=None):
    """In this process. It can be given to ranks as their work."""
    PLATFORMS["cpu"] = PretendGpu() if is_wanted else Platform()
    pretend_streams.state.fault = None
    pretend_streams.counts.clear()
