"""The entry point of `fedstack`, `python -m launch` and `torchrun -m launch`."""

import argparse
import os
import signal
import sys
from typing import TYPE_CHECKING

from simulator import __version__
from simulator.cli import catalog
from simulator.errors import ConfigError

if TYPE_CHECKING:
    from simulator.config import Config

EXAMPLES = """examples:
  fedstack +experiment=fedprox algorithm.mu=0.1 nprocs=2
  fedstack data=npz data.path=mine.npz model=custom model._target_=my_nets.Net +model.width=32
  fedstack -m +experiment=fedprox algorithm.mu=0,0.1,1 seed=0,1,2 run_dir=sweeps/mu
  torchrun --nproc-per-node=2 -m launch +experiment=fedprox
"""


def main(arguments: list[str] | None = None) -> int:
    parent = os.getppid()
    options = _parser().parse_intermixed_args(arguments)
    try:
        # Imported late, so that --help doesn't wait for torch.
        from simulator.cli.launching import launch
        from simulator.runtime import signals

        if options.cfg:
            return _print_config(options.overrides, options.multirun)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            signals.die_with(parent)
        return launch(lambda: configure(options.overrides, options.multirun), options.multirun)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def configure(arguments: list[str], sweep: bool = False) -> dict[str, "Config"]:
    """Each job's checked config, by the job's name."""
    from simulator.cli import compose, overrides, schema

    return {name: schema.build(compose.compose(settings)) for name, settings in overrides.read(arguments, sweep)}


def _print_config(arguments: list[str], sweep: bool) -> int:
    from omegaconf import OmegaConf

    from simulator.cli import compose, overrides, schema

    try:
        configs = [compose.compose(settings) for _, settings in overrides.read(arguments, sweep)]
        for values in configs:
            if not OmegaConf.missing_keys(values):
                schema.build(values)
    except ConfigError as error:
        print(f"fedstack: error: {error}", file=sys.stderr)
        return error.exit_code
    print("---\n".join(map(OmegaConf.to_yaml, configs)), end="")
    return 0


def _parser() -> argparse.ArgumentParser:
    groups = "".join(
        f"  {'+' * (group == 'experiment')}{group}={' | '.join(catalog.options(group))}\n" for group in catalog.groups()
    )
    parser = argparse.ArgumentParser(
        prog="fedstack",
        description="Simulate federated learning, with the clients trained in stacks.",
        epilog=f"choices:\n{groups}\n{EXAMPLES}\nEvery key and its value is shown by --cfg job.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings, in Hydra's override grammar")
    parser.add_argument("-m", "--multirun", action="store_true", help="run a job for each combination of listed values")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config and stop")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's; --cfg always resolves.
    parser.add_argument("--version", action="version", version=f"fedstack {__version__}")
    return parser
