"""`torch_npu.profiler`, with its own activities and without `key_averages`."""

import enum

import torch

ProfilerActivity = enum.Enum("ProfilerActivity", ["CPU", "NPU"])


class profile:
    def __init__(self, *, activities):
        assert set(activities) == set(ProfilerActivity)
        self._host = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])

    def __enter__(self):
        self._host.__enter__()
        self._host.add_metadata("profiler", "torch_npu")
        return self

    def __exit__(self, *details):
        self._host.__exit__(*details)

    def export_chrome_trace(self, output_path):
        self._host.export_chrome_trace(output_path)
