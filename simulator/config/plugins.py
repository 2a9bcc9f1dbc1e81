"""Hydra's launcher plug-ins, and its `--info`."""

import functools
import io
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from simulator.config import backend, catalog
from simulator.errors import ConfigError, RunError, nearest, one_line

IN_THE_EXTRA = ("joblib", "submitit_local", "submitit_slurm")
LOCAL = ("JoblibLauncher", "LocalLauncher")
# So that Hydra writes nothing but the launcher's own files, and leaves logging alone.
QUIET = ["hydra.output_subdir=null", "hydra.sweep.subdir=.", "hydra/job_logging=none", "hydra/hydra_logging=none"]


def is_for_launcher(word: str) -> bool:
    return bool(re.match(r"[+~]*hydra(/launcher=|\.launcher\.)", word))


@dataclass(frozen=True)
class Plugin:
    """A launcher, and its settings."""

    name: str
    settings: dict[str, Any]

    @classmethod
    def find(cls, words: list[str]) -> "Plugin | None":
        """The one that is typed, or that the user's files choose."""
        typed, preset = [word for word in words if is_for_launcher(word)], _preset(words)
        if not typed and not catalog.primary and (preset is None or catalog.is_built_in("experiment", preset)):
            return None
        with backend.initialised(preset) as (name, overrides), _refusing(" ".join(typed) or "hydra/launcher"):
            known = GlobalHydra.instance().config_loader().get_group_options("hydra/launcher")
            for chosen in (word.partition("=")[2] for word in typed if "hydra/launcher=" in word):
                if chosen in IN_THE_EXTRA and chosen not in known:
                    raise ConfigError(
                        f"hydra/launcher={chosen}: needs the extra, as in pip install 'fedstack[launchers]'"
                    )
                if chosen not in known:
                    raise ConfigError(f"hydra/launcher={chosen}: unknown launcher. {nearest(chosen, known)}")
            own = hydra.compose(name, [*overrides, *typed], return_hydra_config=True).hydra
            settings: Any = OmegaConf.to_container(own.launcher)
        if own.runtime.choices["hydra/launcher"] == "basic":
            return None
        if settings.get("nodes", 1) != 1 or settings.get("tasks_per_node", 1) != 1:
            raise ConfigError(
                "hydra.launcher: nodes and tasks_per_node must be 1. A job starts a rank for each of its devices itself"
            )
        return cls(own.runtime.choices["hydra/launcher"], settings)

    @property
    def is_local(self) -> bool:
        """Whether its jobs share this machine."""
        return str(self.settings.get("_target_")).endswith(LOCAL)

    def launch(self, task: Callable[[str], Any], tickets: list[str], folder: Path) -> list[Any]:
        """What `task` gives or raises for each ticket, a word of letters, digits and equals signs.

        Hydra would compose each job's config again, by other rules than ours. So it gets an empty one, and the ticket.
        """
        where = f"hydra.sweep.dir={backend.quoted(str(folder.absolute()))}"
        with backend.initialised(None, is_built_in=True):
            config = hydra.compose(None, [*QUIET, where], return_hydra_config=True)
            with open_dict(config):
                config.hydra.launcher = self.settings
            context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
            with _refusing(f"hydra/launcher={self.name}"):
                launcher = Plugins.instance().instantiate_launcher(context, functools.partial(_call, task), config)
            try:
                returns = launcher.launch([[f"+ticket='{ticket}'"] for ticket in tickets], 0)
            except Exception as error:
                raise RunError(
                    f"hydra/launcher={self.name} failed, and jobs that it has started may go on: {one_line(error)}"
                ) from None
        return [each.return_value if each.status is JobStatus.COMPLETED else each._return_value for each in returns]


def show_info(topic: str, words: list[str]) -> None:
    """Print what Hydra knows of the files and plug-ins that these overrides choose."""
    groups = "|".join([*(group for group in catalog.groups() if group != "experiment"), "hydra/launcher"])
    chosen = [match[1] for word in words if (match := re.fullmatch(rf"\+*(({groups})=\w+)", word))]
    logger, shown = logging.getLogger(), io.StringIO()
    before = logger.level, logger.handlers
    logger.handlers = []
    try:
        # It is printed afterwards, since a pager may take longer than composing is allowed to.
        with (
            backend.initialised(_preset(words)) as (name, overrides),
            _refusing("--info"),
            redirect_stdout(shown),
        ):
            instance = GlobalHydra.instance().hydra
            assert instance is not None
            instance.show_info(topic, name, [*overrides, *chosen])
    finally:
        logger.setLevel(before[0])
        logger.handlers = before[1]
    print(shown.getvalue(), end="")


def _call(task: Callable[[str], Any], config: DictConfig) -> Any:
    return task(config.ticket)


def _preset(words: list[str]) -> str | None:
    """The last that is typed. Of several in a sweep, none."""
    names = [match[1] for word in words if (match := re.fullmatch(r"\+*experiment=(.*)", word))]
    return names[-1] if names and names[-1] in catalog.options("experiment") else None


@contextmanager
def _refusing(setting: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        lines = [*str(error).splitlines()[:1], *str(error.__cause__ or "").splitlines()[:1]]
        raise ConfigError(f"{setting}: {' '.join(dict.fromkeys(lines))[:300]}") from None
