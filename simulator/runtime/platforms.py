"""What differs between the CPU, CUDA and Ascend, behind one interface."""

import functools
import importlib
import importlib.util
import os
import platform
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from simulator.errors import ConfigError, refusing
from simulator.runtime.streams import DeviceStream, Stream

MakeOptimizer = Callable[..., torch.optim.Optimizer]
PACKAGES = ("torch-npu", "apex")
OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}


class Platform:
    """The CPU. An accelerator overrides what differs."""

    kind, backend = "cpu", "gloo"
    variable = ""
    """The environment variable that lists the visible devices."""
    settings: tuple[str, ...] = ("GLOO_", "OMP_NUM_THREADS")
    """How the environment variables begin that a bug report should show."""
    may_saturate = False
    """Whether some device of this kind `saturates`."""
    maps = True
    """Whether `torch.vmap` is known to work."""
    is_asynchronous = False
    """Whether an operator returns before its work is done."""
    graph_class = ""
    """The name of its class of captured graphs, if it has one."""
    captures_by_default = False
    runs_our_kernels = True
    """Those of simulator/kernels."""
    fusing_moves_parameters = False
    """Whether its fused optimisers move the parameters into buffers of their own."""
    switches_determinism = True
    """Whether a process can change it after its first job."""

    def count(self) -> int:
        """The visible devices. Raises ConfigError if the platform's software is there but broken."""
        return 0

    def unused(self) -> str | None:
        """With no visible device: why this machine seems to have one all the same."""
        return None

    def software(self) -> str:
        """The versions below torch."""
        return ""

    def claim(self, index: int | None) -> torch.device:
        """Make a device this process's current one."""
        return torch.device("cpu")

    def name(self, index: int | None) -> str:
        return platform.machine()

    def synchronize(self, device: torch.device) -> None:
        """Wait for the work that is queued on the device."""

    def upload(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """A host's tensor on the device, without waiting."""
        return tensor.to(device)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the host, which may be read only after `synchronize`."""
        return tensor.detach().to("cpu", non_blocking=True, copy=True)

    def stream(self, device: torch.device) -> Stream:
        """A new one."""
        return Stream()

    def mark_time(self) -> Any:
        """The moment at which the device gets here."""
        return time.perf_counter()

    def seconds_between(self, first: Any, second: Any) -> float:
        return float(second - first)

    def keeps(self, device: torch.device, data: torch.Tensor) -> bool:
        """Whether a data set's features should stay on the device."""
        return True

    def weighted_sum(self, factors: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
        """The sum of a stack [K, ...] times its factors [K], in full float32."""
        return torch.tensordot(factors, stack, 1)

    def only_largest(self, rows: torch.Tensor, count: int) -> torch.Tensor:
        """A matrix with zeros in place of all but each row's `count` entries of the largest magnitude."""
        largest = rows.abs().topk(count, sorted=False).indices
        return torch.zeros_like(rows).index_put_(_places(largest), rows.gather(1, largest))

    def set_deterministic(self, on: bool) -> None:
        """Call it for every job, since a process runs one after another."""
        if on != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(on)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def gradients_in_evaluation(self) -> AbstractContextManager[Any]:
        """For a block that back-propagates through a module in evaluation mode."""
        return nullcontext()

    def has_bf16(self) -> bool:
        """Of the claimed device. Like `saturates`, it opens the device, so only a rank may ask."""
        return True

    def float32_rnns(self, dtype: torch.dtype) -> tuple[str, ...]:
        """The recurrent layers, by their `mode`, that must stay in float32 in a pass that is otherwise in `dtype`."""
        return ()

    def saturates(self) -> bool:
        """Whether an overflow gives the largest finite value, and shows only in `take_overflow`."""
        return False

    def take_overflow(self) -> bool:
        """On a device that saturates: whether anything has overflowed since the last call."""
        raise NotImplementedError

    def optimizer(self, name: str, fused: bool) -> MakeOptimizer:
        kind = getattr(torch.optim, OPTIMIZERS[name])
        return functools.partial(kind, fused=True) if fused else kind

    def profiler(self) -> Any:
        """A context manager with `export_chrome_trace`."""
        return _profiler(torch.profiler, self.kind)


class Accelerator(Platform):
    is_asynchronous, runs_our_kernels = True, False

    @property
    def _api(self) -> Any:
        return torch.get_device_module(self.kind)

    def claim(self, index: int | None) -> torch.device:
        self._api.set_device(index)
        return torch.device(f"{self.kind}:{index}")

    def name(self, index: int | None) -> str:
        return str(self._api.get_device_name(index))

    def synchronize(self, device: torch.device) -> None:
        self._api.synchronize(device)

    def upload(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)

    def stream(self, device: torch.device) -> Stream:
        return DeviceStream(self._api, getattr(self._api, self.graph_class), device)

    def mark_time(self) -> Any:
        event = self._api.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, first: Any, second: Any) -> float:
        if not second.query():
            second.synchronize()
        return float(first.elapsed_time(second)) / 1000

    def keeps(self, device: torch.device, data: torch.Tensor) -> bool:
        return bool(data.nbytes < self._api.mem_get_info(device.index)[0] / 3)


class Cuda(Accelerator):
    kind, backend, variable = "cuda", "nccl", "CUDA_VISIBLE_DEVICES"
    settings = ("CUDA_VISIBLE", "NCCL_", "CUBLAS_")
    graph_class, captures_by_default = "CUDAGraph", True

    def software(self) -> str:
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "missing"
        return f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}"

    def count(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def unused(self) -> str | None:
        if not any(Path("/dev").glob("nvidia[0-9]*")):
            return None
        why = "check the driver" if torch.version.cuda else "it is built without CUDA"
        return f"this machine has an NVIDIA GPU that torch {torch.__version__} can't use: {why}"

    def claim(self, index: int | None) -> torch.device:
        # cuBLAS is repeatable only with a fixed workspace. It reads this once, maybe jobs before one that needs it.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        return super().claim(index)

    def set_deterministic(self, on: bool) -> None:
        super().set_deterministic(on)
        torch.backends.cudnn.deterministic = on
        torch.backends.cudnn.allow_tf32 = not on
        if on:
            torch.backends.cudnn.benchmark = False

    def gradients_in_evaluation(self) -> AbstractContextManager[Any]:
        return torch.backends.cudnn.flags(enabled=False)  # Its recurrent layers refuse.

    def has_bf16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def float32_rnns(self, dtype: torch.dtype) -> tuple[str, ...]:
        # Autocast gives cuDNN's layers float16 whatever it was asked for, and bf16 has no loss scale to go with that.
        return ("LSTM", "GRU", "RNN_TANH", "RNN_RELU") if dtype is torch.bfloat16 else ()


class Npu(Accelerator):
    kind, backend, variable = "npu", "hccl", "ASCEND_RT_VISIBLE_DEVICES"
    settings = ("ASCEND_RT_", "HCCL_", "INF_NAN_MODE", "TORCH_NPU_")
    may_saturate = True
    maps = False  # torch-npu's documents disagree with each other on it.
    graph_class = "NPUGraph"  # It is documented for inference only.
    fusing_moves_parameters, switches_determinism = True, False
    _began_deterministic: bool | None = None

    def software(self) -> str:
        return (
            f"CANN in {os.path.realpath(home) if (home := os.environ.get('ASCEND_HOME_PATH')) else 'an unknown place'}"
        )

    @property
    def _api(self) -> Any:
        return _torch_npu().npu

    def count(self) -> int:
        if importlib.util.find_spec("torch_npu") is None:
            return 0
        # torch-npu stops reading at the first other character, and would silently show fewer devices.
        # CANN shows none if the ids don't ascend.
        listed = os.environ.get(self.variable, "")
        ids = [int(each) for each in re.findall(r"\d+", listed)]
        if not re.fullmatch(r"(-1|\d+(,\d+)*)?", listed) or ids != sorted(set(ids)):
            raise ConfigError(
                f"{self.variable}={listed}: must be distinct ids with commas and no spaces, in ascending order, "
                "as in 0,1,2. For another order, use device_list"
            )
        return int(self._api.device_count()) if self._api.is_available() else 0

    def unused(self) -> str | None:
        if importlib.util.find_spec("torch_npu"):
            return "torch-npu sees no NPU: check the driver with npu-smi, and in a container the --device options"
        return "this machine has an Ascend NPU, but no torch-npu" if Path("/dev/davinci_manager").exists() else None

    def claim(self, index: int | None) -> torch.device:
        device = super().claim(index)
        # A 910A would compile each operator for each new shape, and packs and last batches have many.
        self._api.set_compile_mode(jit_compile=False)
        return device

    def weighted_sum(self, factors: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
        # A 910A rounds the inputs of every matrix product to float16, in which a small update is zero.
        return (stack * factors.view(-1, *[1] * (stack.dim() - 1))).sum(0)

    def only_largest(self, rows: torch.Tensor, count: int) -> torch.Tensor:
        # torch-npu documents only a sorted `topk`, `index_put_` only for int64, and no `scatter_`.
        largest = rows.abs().topk(count).indices
        marks = torch.zeros_like(rows, dtype=torch.int64).index_put_(_places(largest), torch.ones_like(largest))
        return rows.where(marks.bool(), 0)

    def keeps(self, device: torch.device, data: torch.Tensor) -> bool:
        # index_select is not documented for bytes.
        return data.dtype != torch.uint8 and super().keeps(device, data)

    def set_deterministic(self, on: bool) -> None:
        if self._began_deterministic is None:
            self._began_deterministic = on
        if on and not self._began_deterministic:
            raise ConfigError(
                "deterministic=true: this process has used the NPU without it, and Ascend keeps a process's first "
                "setting. Run the deterministic jobs first, or in a command of their own"
            ).by_all()
        super().set_deterministic(on)
        self._api.conv.allow_hf32 = not on
        if on:
            os.environ.setdefault("HCCL_DETERMINISTIC", "true")

    def has_bf16(self) -> bool:
        return bool(self._api.is_bf16_supported())

    def float32_rnns(self, dtype: torch.dtype) -> tuple[str, ...]:
        return ("LSTM",)  # torch-npu documents it for float32 only.

    def saturates(self) -> bool:
        return not self._api.utils.is_support_inf_nan()

    def take_overflow(self) -> bool:
        overflowed = bool(self._api.get_npu_overflow_flag())
        if overflowed:
            self._api.clear_npu_overflow_flag()
        return overflowed

    def optimizer(self, name: str, fused: bool) -> MakeOptimizer:
        # torch's own fused optimisers would fall back to the CPU.
        return getattr(_torch_npu().optim, f"NpuFused{OPTIMIZERS[name]}") if fused else super().optimizer(name, False)

    def profiler(self) -> Any:
        return _profiler(_torch_npu().profiler, self.kind)


@contextmanager
def keeping_determinism() -> Iterator[None]:
    """After the block, torch's own settings that `set_deterministic` changes are as they were."""
    cudnn: Any = torch.backends.cudnn
    is_on, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        allows_tf32 = cudnn.allow_tf32
    except RuntimeError:
        allows_tf32 = True  # Its default. torch won't tell once the newer `fp32_precision` disagrees with it.
    names = [(torch.utils.deterministic, "fill_uninitialized_memory"), (cudnn, "deterministic"), (cudnn, "benchmark")]
    names += [(cudnn.conv, "fp32_precision"), (cudnn.rnn, "fp32_precision")]
    values = [getattr(owner, name) for owner, name in names]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(is_on, warn_only=warns)
        cudnn.allow_tf32 = allows_tf32  # First, since it overwrites `fp32_precision`.
        for (owner, name), value in zip(names, values, strict=True):
            if getattr(owner, name) != value:
                setattr(owner, name, value)


@functools.cache
def _torch_npu() -> Any:
    advice = "It needs the CPU build of torch, and CANN: source /usr/local/Ascend/ascend-toolkit/set_env.sh. "
    advice += "To run without it, set device=cpu"
    with refusing("torch-npu is installed but doesn't load", ImportError, OSError, RuntimeError, advice=advice):
        return importlib.import_module("torch_npu")


def _places(columns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """An index of these columns [K, N] in each of K rows."""
    return torch.arange(len(columns), device=columns.device)[:, None], columns


def _profiler(module: Any, kind: str) -> Any:
    return module.profile(activities=[getattr(module.ProfilerActivity, n) for n in sorted({"CPU", kind.upper()})])


PLATFORMS = {each.kind: each for each in (Platform(), Cuda(), Npu())}


def platform_of(device: torch.device) -> Platform:
    return PLATFORMS[device.type]
