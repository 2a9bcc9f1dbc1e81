"""Reading weights from a file or a model hub. No code in a file is run."""

import re
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from simulator.errors import ConfigError, one_line, refusing


def read_weights(path: str, source: str) -> dict[str, Tensor]:
    """A safetensors file. `source` begins errors."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise ConfigError(f"{source}: {'is a folder, not a file' if file.is_dir() else 'no such file'}")
    with refusing(f"{source}: not a whole safetensors file", safetensors.SafetensorError, OSError):
        return safetensors.torch.load_file(file)


def published_weights(name: str, source: str) -> dict[str, Tensor]:
    """A safetensors file, a `state_dict` as torchvision publishes them, or OWNER/MODEL on the Hugging Face hub."""
    file = Path(name).expanduser()
    if file.suffix in (".pth", ".pt", ".bin") and file.is_file():
        try:
            return {key: tensor.detach() for key, tensor in torch.load(file, "cpu", weights_only=True).items()}
        except Exception as error:  # A damaged file can raise nearly anything.
            raise ConfigError(f"{source}: not a plain state_dict ({one_line(error)[:120]})") from None
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and file.suffix not in (
        ".pth",
        ".pt",
        ".bin",
        ".safetensors",
    )
    if is_hub_name and not file.exists():
        from huggingface_hub import hf_hub_download

        with refusing(f"{source}: no such file, and the hub doesn't give it"):
            name = hf_hub_download(name, "model.safetensors")
    return read_weights(name, source)
