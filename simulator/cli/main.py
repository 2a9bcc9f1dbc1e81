"""The entry point of `fedstack`, `python -m launch` and `torchrun -m launch`."""

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simulator import __version__
from simulator.cli.report import report
from simulator.config import catalog, spelling
from simulator.errors import RunError, show
from simulator.runtime.autoload import importing

if TYPE_CHECKING:
    from simulator.config.config import Config

USAGE = """fedstack [-m] [--cfg job] [KEY=VALUE ...]    train
       fedstack study NAME|FILE [KEY=VALUE ...]     tune and run all the methods of a study, and write its report
       fedstack eval RUN_DIR [KEY=VALUE ...]        score a run's saved model, changing nothing
       fedstack predict RUN_DIR FILE [--out FILE]   apply a run's model to rows, texts or pictures
       fedstack predict RUN_DIR --prompt TEXT       let a run's language model answer
       fedstack probe RUN_DIR [KEY=VALUE ...]       score a linear layer on its frozen backbone, changing nothing
       fedstack detect RUN_DIR IMAGE... [--out DIR] find the text in pictures
       fedstack repeat RUN_DIR [KEY=VALUE ...]      start a new run from a run's config
       fedstack forget RUN_DIR clients=[ID] ...     start a new run that forgets some of a run's clients
       fedstack audit RUN_DIR [--out DIR] ...       attack a run's model, to see what it gives away
       fedstack data [KEY=VALUE ...] [--out DIR]    show a split, and save it, without training
       fedstack report DIR... [--out DIR] ...       compare runs and sweeps, in a table and figures
       fedstack list [GROUP ...]                    name the experiments, algorithms, data sets, models and more
       fedstack doctor [KEY=VALUE ...]              check this machine's devices against the CPU"""

ON_A_CHECKPOINT = ("eval", "predict", "probe", "detect", "audit")
TOPICS = ("plugins", "searchpath", "defaults-tree", "defaults", "config")

EXAMPLES = """examples:
  fedstack +experiment=fedprox algorithm.mu=0.1 nprocs=2
  fedstack data=npz data.path=mine.npz model=custom model._target_=my_nets.Net +model.width=32
  fedstack -m +experiment=fedprox algorithm.mu=0,0.1,1 seed=0,1,2 run_dir=sweeps/mu
  fedstack report sweeps/mu --out figures
  fedstack study drift
  fedstack run_dir=runs/mine resume=true rounds=200
  torchrun --nproc-per-node=2 -m launch +experiment=fedprox
"""


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    # A notebook hands this to its commands. Where their Python lacks that package, matplotlib would refuse to load.
    if "matplotlib_inline" in os.environ.get("MPLBACKEND", ""):
        del os.environ["MPLBACKEND"]
    try:
        return report(arguments[1:]) if arguments[:1] == ["report"] else _command(arguments)
    except RunError as error:
        show(error)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _command(arguments: list[str]) -> int:
    parent = os.getppid()
    parser = _parser()
    # --info needs no topic, so a setting may follow it.
    arguments = [
        "--info=all" if word in ("--info", "-i") and "=" in after else word
        for word, after in zip(arguments, [*arguments[1:], ""], strict=False)
    ]
    options = parser.parse_intermixed_args(arguments)
    words, sweep = options.overrides, options.multirun
    name = words[0] if words else ""
    if name in (*ON_A_CHECKPOINT, "repeat", "forget") and len(words) == 1:
        parser.error(f"{name} needs a RUN_DIR")
    if name == "study" and len(words) == 1:
        parser.error("study needs a FILE, or a name from fedstack list study")
    sweep = sweep or name == "study"
    if name in (*ON_A_CHECKPOINT, "forget", "doctor", "data", "list") and sweep:
        parser.error(f"{name} takes no --multirun")
    if options.out and name not in ("study", "predict", "detect", "data", "audit"):
        parser.error(
            "--out is for report, study, predict, detect, data and audit; run_dir says where a run's results go"
        )
    for option, takers in {"client": ("predict", "audit"), "prompt": ("predict",), "iterations": ("audit",)}.items():
        if getattr(options, option) is not None and name not in takers:
            parser.error(f"--{option} is for {' and '.join(takers)}")
    if options.out and options.prompt is not None:
        parser.error("--out is for a FILE; the answer to --prompt is printed")
    if options.config_name and name in (*ON_A_CHECKPOINT, "repeat", "forget", "list", "doctor"):
        parser.error(f"{name} takes no --config-name")
    if name == "list":
        with catalog.users_folder(options.config_dir):
            print(catalog.listing(words[1:]))
        return 0
    files = [word for word in words[2:] if name in ("predict", "detect") and ("=" not in word or os.path.exists(word))]
    if name == "detect" and not files:
        parser.error("detect needs an IMAGE, or a folder of them")
    if name == "predict" and len(files) + (options.prompt is not None) != 1:
        parser.error("predict needs one FILE, or a folder of pictures, or --prompt")
    words = [*words[:2], *(word for word in words[2:] if word not in files)]
    if not ("LOCAL_RANK" in os.environ or options.config_dir or options.config_name):
        spelling.check(words)
    # These take seconds, which --help and a typo don't wait for. A program that calls `main` keeps its collector.
    with contextlib.nullcontext() if "torch" in sys.modules else importing():
        from simulator.cli import commands, doctor
        from simulator.cli.forget import forget
        from simulator.cli.launchers import Launcher, launch
        from simulator.cli.predict import detect, predict_file, predict_prompt
        from simulator.cli.sweeps.study import run_study
        from simulator.cli.sweeps.sweep import run_sweep, sweeping
        from simulator.config import plugins, saved
        from simulator.job.resume import hinting_at_moves
        from simulator.runtime import signals

    typed, words = words, [word for word in words if not (sweep and plugins.is_for_launcher(word))]

    def command(launcher: Launcher) -> int:
        if name == "doctor":
            return doctor.examine(launcher, words[1:], configure)
        if name == "forget":
            forget(launcher, words[1:], configure)
            return 0
        if name == "study":
            return run_study(launcher, typed[1:], options.out)
        jobs = launcher.configure(words, lambda words: configure(words, sweep))
        if sweep:
            with sweeping(launcher, typed) as batch:
                return run_sweep(batch, jobs)
        (config,) = jobs.values()
        if name == "data":
            launcher.once(lambda: commands.show_data(config, options.out))
        elif name == "detect":
            launcher.once(lambda: detect(config, _path(words[1]), list(map(_path, files)), options.out))
        elif options.prompt is not None:
            launcher.once(lambda: predict_prompt(config, _path(words[1]), options.prompt, options.client))
        elif name == "predict":
            launcher.once(lambda: predict_file(config, _path(words[1]), _path(files[0]), options.client, options.out))
        elif name == "audit":
            commands.audit(launcher, config, _path(words[1]), options.client, options.iterations, options.out)
        elif name in ON_A_CHECKPOINT:
            (commands.score if name == "eval" else commands.probe)(launcher, config, _path(words[1]))
        else:
            with hinting_at_moves(config, name == "repeat" and not config.resume):
                commands.train(launcher, config, repeated=saved.repeated(words))
        return 0

    with catalog.users_folder(options.config_dir, options.config_name):
        for topic in TOPICS[:-1]:
            if options.info in (topic, "all"):
                plugins.show_info(topic, typed)
        if options.cfg or options.info:
            return _print_config(words, sweep) if options.cfg or options.info in ("config", "all") else 0
        if "TORCHELASTIC_RUN_ID" in os.environ:
            signals.die_with(parent)
        return launch(command)


def configure(words: list[str], sweep: bool = False) -> dict[str, "Config"]:
    """Each job's checked config, by the job's name."""
    from simulator.config import schema

    return {name: schema.build(values) for name, values in _compose(words, sweep).items()}


def _compose(words: list[str], sweep: bool) -> dict[str, dict[str, Any]]:
    from simulator.config import backend, overrides, saved

    if words[:1] == ["study"]:
        from simulator.cli.sweeps.study import study_of, values_of

        return values_of(study_of(words[1:]))
    if words[:1] == ["data"]:
        words = ["repeat", *words[1:]] if words[1:] and "=" not in words[1] and words[1][0] != "~" else words[1:]
    with backend.at_one_time():
        if words and words[0] in (*ON_A_CHECKPOINT, "repeat"):
            read, path = saved.for_repeating if words[0] == "repeat" else saved.for_scoring, _path(words[1])
            return {name: read(settings, path) for name, settings in overrides.read(words[2:], sweep)}
        jobs = overrides.read(words, sweep)
        return {name: saved.for_training(settings, name if sweep else None) for name, settings in jobs}


def _path(word: str) -> Path:
    return Path(word).expanduser()


def _print_config(words: list[str], sweep: bool) -> int:
    from simulator.config import backend, schema

    configs = _compose(words, sweep).values()
    for values in configs:
        if not backend.missing_keys(values):
            schema.build(values)
    print("---\n".join(map(backend.to_yaml, configs)), end="")
    return 0


def _parser() -> argparse.ArgumentParser:
    groups = "".join(f"  {catalog.as_typed(group)}{' | '.join(catalog.options(group))}\n" for group in catalog.groups())
    parser = argparse.ArgumentParser(
        prog="fedstack",
        usage=USAGE,
        description="Simulate federated learning, with the clients trained in stacks.",
        epilog=f"choices:\n{groups}\n{EXAMPLES}\nEvery key and its value is shown by --cfg job.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings, in Hydra's override grammar")
    parser.add_argument("-m", "--multirun", action="store_true", help="run a job for each combination of listed values")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config and stop")
    parser.add_argument(
        "--out", type=_path, metavar="DIR", help="where predict, detect, data and audit write, or a study its report"
    )
    parser.add_argument("--client", metavar="ID", help="predict with this client's own model, or audit its update")
    parser.add_argument("--iterations", type=int, metavar="N", help="of audit's gradient inversion")
    parser.add_argument("--prompt", metavar="TEXT", help="predict for this one text")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder with your own experiment/NAME.yaml")
    parser.add_argument("-cp", "--config-path", dest="config_dir", help=argparse.SUPPRESS)  # Hydra's other name.
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="your own primary config, in that folder or here")
    parser.add_argument(
        "-i", "--info", nargs="?", const="all", choices=["all", *TOPICS], help="print what Hydra has found, and stop"
    )
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's; --cfg always resolves.
    parser.add_argument("--version", action="version", version=f"fedstack {__version__}")
    return parser
