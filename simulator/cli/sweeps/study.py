"""`fedstack study`: tune on the first seed, run the winners on all, and write the report."""

import functools
import re
from dataclasses import replace
from pathlib import Path

from simulator.cli.launchers import Launcher
from simulator.cli.sweeps.sweep import Sweep, sweeping
from simulator.config import backend, plugins, schema
from simulator.config.compose import Values, compose
from simulator.config.config import Config
from simulator.config.keys import IGNORED_IN_REPORTS
from simulator.config.study import Study, StudyJob, keys_of
from simulator.config.study_file import read_study
from simulator.errors import ConfigError, Diverged, RunError, naming, nearest
from simulator.job.job import Job
from simulator.notes import Notes, counted
from simulator.reports.grouping import within
from simulator.reports.options import ReportOptions
from simulator.reports.published import Published
from simulator.reports.reading import SEEDS
from simulator.reports.report import choose_settings, write_report
from simulator.runs import folder
from simulator.runs.early_stop import ALLOWED
from simulator.runs.files import replace_file
from simulator.runs.progress import say

RUNS, REPORT, PUBLISHED = "runs", "report", "published.txt"
ONLY = "methods="


def run_study(launcher: Launcher, words: list[str], out: Path | None) -> int:
    """`words` are the study's name and typed overrides. Gives the exit status."""
    study = launcher.group.alike(lambda: study_of(words))
    configs = launcher.configure(words, lambda _: _configs_of(study))
    presets = [f"+experiment={each.text}" for each in study.settings if each.key == "experiment"]
    typed = [word for word in words[1:] if not word.startswith(ONLY)]
    with sweeping(launcher, [*presets, *study.launcher, *typed]) as sweep:
        return _run(sweep, study, configs, out, typed)


def study_of(words: list[str]) -> Study:
    typed = [word for word in words[1:] if not plugins.is_for_launcher(word)]
    study = functools.reduce(Study.with_typed, (w for w in typed if not w.startswith(ONLY)), read_study(words[0]))
    chosen = [word.removeprefix(ONLY) for word in typed if word.startswith(ONLY)]
    return study.with_only(chosen[-1].split(",")) if chosen else study


def values_of(study: Study) -> dict[str, Values]:
    """Each job's config, from the file alone. So an edit that changes a job which has begun is refused, not ignored."""
    values = {}
    with backend.at_one_time():
        for name, job in study.jobs().items():
            with naming(f"job {name}"):
                values[name] = compose(job.overrides)
    return values


def _configs_of(study: Study) -> dict[str, Config]:
    configs = {}
    for name, values in values_of(study).items():
        with naming(f"job {name}"):
            configs[name] = schema.build(values)
    if len(folders := {config.folder for config in configs.values()}) > 1 or None in folders:
        raise ConfigError(f"{study.name}: run_dir must be one folder, for all the jobs of a study")
    return configs


def _run(sweep: Sweep, study: Study, configs: dict[str, Config], out: Path | None, typed: list[str]) -> int:
    """A setting that diverges is no failure if its grid has a winner: it has merely lost."""
    launcher, jobs, root = sweep.launcher, study.jobs(), sweep.root(configs)
    options = launcher.once(lambda: _options(study))
    published = launcher.once(lambda: Published(**study.published) if study.published else None)
    configs = {name: replace(config, run_dir=str(root / RUNS)) for name, config in configs.items()}
    ran: dict[str, Config] = {}
    failures: dict[str, RunError] = {}

    def folders() -> dict[Path, str]:
        return {path: name for name in ran if folder.holds_run(path := root / RUNS / name)}

    def winners() -> list[str]:
        """Their jobs on all seeds. The report will choose the same, and warn."""
        found = folders()
        best = choose_settings(list(found), replace(options, where=()), Notes()) if found else []
        settings = {_setting(jobs[found[path]]) for winner in best for path in winner.folders}
        return [name for name, job in jobs.items() if _setting(job) in settings]

    wanted = _on_first_seed(jobs) if study.tune else list(jobs)
    heading = f"tuning by {study.tune} on the first seed" if study.tune else "every setting on all seeds"
    # If a winner fails on another seed, the next best takes its place.
    while batch := {name: configs[name] for name in wanted if name not in ran}:
        launcher.say(f"{heading}: {counted(len(batch), 'job')}")
        failures |= sweep.run(batch, verify=functools.partial(_check_validation, options))
        ran |= batch
        if study.tune:
            wanted, heading = launcher.once(winners), "the winners on the other seeds"
    sweep.conclude(ran, failures)

    def report() -> None:
        if found := folders():
            say("")
            write_report(list(found), options, out or root / REPORT)
        if published and (winning := [path for path, name in found.items() if name in wanted]):
            table = published.beside(winning, options) + _departures(study, typed)
            replace_file(root / PUBLISHED, f"{table}\n")
            say(f"\n{table}")

    launcher.once(report)
    won = {_contest(study, jobs[name]) for name in wanted}
    has_lost = {name for name in ran if name not in wanted and _contest(study, jobs[name]) in won}
    has_lost |= set(ran) if published and published.rounds else set()
    return int(any(name not in has_lost or not isinstance(error, Diverged) for name, error in failures.items()))


def _departures(study: Study, typed: list[str]) -> str:
    """What was typed that may set the runs apart from the published ones."""
    harmless = {*SEEDS, *IGNORED_IN_REPORTS, *keys_of(study.axes), "data.path"}
    changes = [
        word for word in typed if not (plugins.is_for_launcher(word) or within(word.partition("=")[0], harmless))
    ]
    return f"\nOurs depart from the study's file, by {' '.join(changes)}." if changes else ""


def _options(study: Study) -> ReportOptions:
    """By default the axes are the columns, and they and the methods stand in the file's order."""
    grids = keys_of([axis for method in study.methods for axis in method.grid])
    try:
        if seed := next((key for key in grids if key in SEEDS), None):
            raise ConfigError(f"{seed} belongs under `axes:`, since seeds are averaged and never chosen")
        if study.tune and not study.tune.startswith(ALLOWED):
            raise ConfigError(f"tune: {study.tune}: must be a score such as val/accuracy, and never one on test data")
        if study.tune and not grids:
            raise ConfigError("tune: has no effect, since no method has a grid")
        if "over" in study.report or (study.tune and study.report.get("select") not in (None, study.tune)):
            raise ConfigError("report: a study chooses over its grids, by `tune`. Leave out `select` and `over`")
        options = ReportOptions.from_dict(study.report)
        labels = [method.label for method in study.methods]
        if options.baseline and not options.rows and options.baseline not in [*labels, *options.headings.values()]:
            raise ConfigError(f"--baseline {options.baseline}: is no method here. {nearest(options.baseline, labels)}")
        if select := study.tune or options.select:
            options = replace(options, select=select, over=tuple(grids))
        axes = [key for key in keys_of([axis for axis in study.axes if len(axis) > 1]) if key not in options.rows]
        columns = tuple(key for key in axes if not within(key, {*SEEDS, *IGNORED_IN_REPORTS}))
        order = labels + ([] if options.columns else _conditions(study, columns))
        return replace(options, columns=options.columns or columns, order=(*options.order, *order))
    except ConfigError as error:
        raise ConfigError(f"{study.name}: {str(error).replace('--', 'report.')}") from None


def _conditions(study: Study, keys: tuple[str, ...]) -> list[str]:
    """What a report calls each value of the axes of these keys. Lists and paths have no such name."""
    values = [
        [f"{each.key}={each.text}" for each in value if each.key in keys] for axis in study.axes for value in axis
    ]
    return [" ".join(words) for words in values if words and all(re.fullmatch(r"[\w.=+-]+", word) for word in words)]


def _check_validation(options: ReportOptions, job: Job) -> None:
    """Found out only afterwards, it would have cost all the runs."""
    for score in filter(None, (options.select, options.best)):
        if not score.startswith("train/") and "val" not in job.data.held_out:
            raise ConfigError(f"{score} needs validation data; set data.val_fraction").by_all()


def _on_first_seed(jobs: dict[str, StudyJob]) -> list[str]:
    first: dict[tuple[str, ...], str] = {}
    for name, job in jobs.items():
        first.setdefault(_setting(job), name)
    return list(first.values())


def _setting(job: StudyJob) -> tuple[str, ...]:
    """Equal for jobs that differ only in their seeds."""
    return job.label, *(f"{each.key}={each.text}" for each in job.point if each.key not in SEEDS)


def _contest(study: Study, job: StudyJob) -> tuple[str, ...]:
    """Equal for the jobs of one method in one column."""
    keys = keys_of(study.axes)
    return _setting(replace(job, point=[each for each in job.point if each.key in keys]))
