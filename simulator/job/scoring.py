"""A job that scores a run's checkpoint, on the run's own data or on other data."""

from dataclasses import replace

from simulator.config import saved, schema
from simulator.config.config import Config
from simulator.data.checks.copies import trained_keys
from simulator.data.sources.columns import Columns
from simulator.errors import ConfigError
from simulator.job.job import Job
from simulator.job.prepare import prepare
from simulator.job.resume import PreviousRun
from simulator.job.reuse import record_of
from simulator.runs.trained import Trained


def prepare_scoring(config: Config, run: PreviousRun) -> Job:
    try:
        return prepare(config, run)
    except ConfigError as error:
        own_error = error
    try:
        trained = trained_of(run, with_keys=True)
    except ConfigError as error:
        if str(error) == str(own_error):
            raise
        raise ConfigError(
            f"{run.path} has no record of its training samples, so scoring other data takes its own too: {error}"
        ) from None
    reader = replace(config.data, split_by=None) if isinstance(config.data, Columns) else config.data
    return prepare(replace(config, data=reader), replace(run, trained=trained))


def trained_of(run: PreviousRun, with_keys: bool = False) -> Trained:
    """What the run's folder doesn't record is found by reading the run's data again."""
    trained = Trained.of_run(run.path)
    if trained and (trained.keys is not None or not with_keys):
        return trained
    job = prepare(schema.build(saved.for_scoring([], run.path)), run)
    return replace(trained or record_of(job.config, job.data, ()), keys=trained_keys(job.data))
