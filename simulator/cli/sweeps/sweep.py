"""A sweep: check all its jobs, then run them side by side, in turn, or through one of Hydra's launchers."""

import contextlib
import gc
import os
import shlex
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from simulator.cli.commands import train
from simulator.cli.launchers import Launcher
from simulator.cli.sweeps import checking
from simulator.cli.sweeps.checking import Needs
from simulator.cli.sweeps.display import Display
from simulator.cli.sweeps.side_by_side import run_side_by_side
from simulator.cli.sweeps.submitting import submit
from simulator.config.config import Config, SweepConfig
from simulator.config.plugins import Plugin
from simulator.errors import ConfigError, Interrupted, RunError, warn
from simulator.job.job import Job
from simulator.job.sources import Sources
from simulator.notes import WARNING, counted
from simulator.runs import folder
from simulator.runs.files import writing
from simulator.runs.progress import say
from simulator.runs.summary import warnings_of

FEW = 10  # So many jobs are checked in a moment, and can be named one by one.


@dataclass
class Sweep:
    """Runs one batch of jobs after another. A job's folder is its name, under its config's `run_dir`."""

    launcher: Launcher
    plugin: Plugin | None
    sources: Sources
    new_root: Path | None = None
    """The folder that was made for jobs without a `run_dir`."""

    def run(
        self, jobs: dict[str, Config], warning: str | None = None, verify: Callable[[Job], None] = lambda _: None
    ) -> dict[str, RunError]:
        """Check every job, then run those that are not done, after the `warning`. Gives the failures."""
        launcher, plugin, parallel = self.launcher, self.plugin, _parallel(jobs)
        if plugin and not launcher.spawns:
            raise ConfigError(f"hydra/launcher={plugin.name}: starts its own processes; leave torchrun out").by_all()
        jobs = {name: replace(config, sweep=SweepConfig("auto")) for name, config in jobs.items()}
        if len(jobs) > FEW:
            launcher.say(f"checking {counted(len(jobs), 'job')}")
        if plugin and not plugin.is_local:
            needs, waiting = {}, launcher.once(lambda: checking.check_for_elsewhere(self.placed(jobs), self.sources))
        else:
            needs = checking.check(launcher, self.placed(jobs), self.sources, verify)
            waiting = {name: own.stale for name, own in needs.items()}
        if warning and waiting:
            launcher.once(lambda: warn(warning))
        if self.new_root is None and any(config.folder is None for config in jobs.values()):
            self.new_root = launcher.once(lambda: folder.new_folder("sweep"))
        placed, root = self.placed(jobs), self.root(jobs)
        if stale := {name: reason for name, reason in waiting.items() if reason}:
            placed |= launcher.once(lambda: _start_anew(stale, placed), interruptible=False)
        if done := [f"{name} has finished already" for name in sorted(jobs.keys() - set(waiting))]:
            launcher.say(*(done if len(done) <= FEW else [f"{counted(len(done), 'job')} have finished already"]))
        display = Display(len(jobs), len(done), launcher.group.rank == 0)
        try:
            if plugin and waiting:
                if parallel != "auto":
                    warn(f"{WARNING}sweep.parallel has no effect, since hydra/launcher={plugin.name} runs the jobs")
                launcher.once(lambda: submit(plugin, {name: placed[name] for name in waiting}, needs, root, display))
            elif waiting:
                self._run_here({name: (placed[name], needs[name]) for name in waiting}, parallel, display)
        except Interrupted:
            if launcher.group.rank == 0:
                where = f" run_dir={shlex.quote(str(self.new_root))}" if self.new_root else ""
                has_all = not where and all(config.resume == "auto" for config in jobs.values())
                warn("to carry on, repeat the command" + ("" if has_all else f" with{where} resume=auto"))
            raise
        return display.failures

    def placed(self, jobs: dict[str, Config]) -> dict[str, Config]:
        """Each job with its own folder, as far as that is known yet."""
        return {
            name: replace(config, run_dir=str(root / name)) if (root := config.folder or self.new_root) else config
            for name, config in jobs.items()
        }

    def root(self, jobs: dict[str, Config]) -> Path:
        """The innermost folder that holds all jobs, whose `run_dir` may differ by an interpolation."""
        roots = {root for config in jobs.values() if (root := config.folder or self.new_root)}
        return (
            roots.pop() if len(roots) == 1 else Path(os.path.relpath(os.path.commonpath(map(os.path.abspath, roots))))
        )

    def conclude(self, jobs: dict[str, Config], failures: dict[str, RunError]) -> None:
        """The last lines."""
        warnings = self.launcher.once(lambda: _warnings(self.placed(jobs)), interruptible=False)
        failed = [f"{failures[name].status}: {name}" for name in jobs if name in failures]
        ending = f"{len(jobs) - len(failed)} of {len(jobs)} jobs finished; results are in {self.root(jobs)}"
        self.launcher.say(*warnings, *failed, ending)

    def _run_here(self, jobs: dict[str, tuple[Config, Needs]], parallel: int | str, display: Display) -> None:
        launcher = self.launcher
        free = {name: job for name, job in jobs.items() if not job[1].keeps_ranks}
        count = _side_by_side(parallel, [needs for _, needs in free.values()])
        if count > 1 and not self._all_see(next(iter(free.values()))[0]):
            launcher.say("the nodes don't share the sweep's folder, so the jobs run in turn")
        elif count > 1:
            launcher.say(f"running {counted(len(free), 'job')}, {count} side by side")
            run_side_by_side(launcher.group, count, free, self.sources, display)
            jobs = {name: job for name, job in jobs.items() if name not in free}
        elif parallel not in ("auto", 1) and not free:
            launcher.say(
                f"{WARNING}sweep.parallel has no effect, since every job needs several ranks, for nprocs or DDP"
            )
        for name, (config, _) in jobs.items():
            number = display.number
            display.advance(name, 0)
            launcher.say(f"job {number}: {name}  [{display.tally()}]")
            try:
                train(launcher, config, sources=self.sources)
                display.end(name, None)
            except Interrupted:
                raise
            except RunError as error:
                launcher.report(error)
                display.end(name, error)
            if name in display.failures:
                gc.collect()  # The error and its frames form a cycle, and the next job may need their memory.

    def _all_see(self, config: Config) -> bool:
        """Whether each node can reach the job's folder. Otherwise the results would be scattered over their disks."""
        assert config.folder is not None
        group = self.launcher.group
        if group.size == group.local_size:
            return True
        root = config.folder.parent

        def leave_mark() -> Path:
            with writing(root):
                root.mkdir(parents=True, exist_ok=True)
                (mark := root / f".{uuid.uuid4().hex}").touch()
            return mark

        mark = self.launcher.once(leave_mark)
        seen = all(group.gather(mark.exists()))
        self.launcher.once(mark.unlink, interruptible=False)
        return seen


@contextlib.contextmanager
def sweeping(launcher: Launcher, words: list[str]) -> Iterator[Sweep]:
    """With the launcher plug-in that these overrides choose, if any."""
    with contextlib.ExitStack() as files:
        yield Sweep(launcher, launcher.once(lambda: Plugin.find(words)), Sources(files))


def run_sweep(sweep: Sweep, jobs: dict[str, Config]) -> int:
    """Gives the exit status."""
    strangers = sweep.launcher.once(lambda: _strangers(jobs))
    failures = sweep.run(jobs, strangers)
    sweep.conclude(jobs, failures)
    return 1 if failures else 0


def _start_anew(stale: dict[str, str], jobs: dict[str, Config]) -> dict[str, Config]:
    """Set these jobs' folders aside, and give their configs for a new start."""
    configs = {name: checking.anew(jobs[name]) for name in stale}
    kept = {name: folder.set_aside(path) for name in stale if (path := jobs[name].folder)}
    for reason in dict.fromkeys(stale.values()):
        first, *others = (name for name in stale if stale[name] == reason)
        who = f"{first} and {counted(len(others), 'other job')} run" if others else f"{first} runs"
        say(f"{who} again: {reason}. The old results are kept, as in {kept[first]}")
    return configs


def _parallel(jobs: dict[str, Config]) -> int | str:
    if len(counts := {config.sweep.parallel for config in jobs.values()}) > 1:
        raise ConfigError("sweep.parallel: must be the same for all jobs").by_all()
    return counts.pop()


def _side_by_side(parallel: int | str, needs: list[Needs]) -> int:
    """How many jobs to run at once. `auto` runs them in turn if one alone would keep more processes busy."""
    if isinstance(parallel, int):
        return min(parallel, len(needs))
    count = min([len(needs), *(each.room for each in needs)])
    return count if all(count >= each.ranks for each in needs) else 1


def _strangers(jobs: dict[str, Config]) -> str | None:
    """A warning, if a sweep's folder holds other runs."""
    for root in dict.fromkeys(config.folder for config in jobs.values()):
        for each in sorted(root.glob("*")) if root else ():
            if each.name not in jobs and not each.name.startswith(folder.STALE) and folder.holds_run(each):
                return (
                    f"{WARNING}{root} also holds {each.name}, which is no job of this sweep. "
                    "A job is known by its swept keys, in the order typed"
                )
    return None


def _warnings(jobs: dict[str, Config]) -> list[str]:
    """The jobs' warnings, each once, which would otherwise have scrolled away."""
    warned: dict[str, list[str]] = {}
    for name, config in jobs.items():
        for line in warnings_of(config.folder) if config.folder else ():
            warned.setdefault(line, []).append(name)
    return [f"{line} (in {names[0] if len(names) == 1 else f'{len(names)} jobs'})" for line, names in warned.items()]
