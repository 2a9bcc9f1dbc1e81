"""Which settings make a table's rows and its columns."""

from collections.abc import Sequence
from dataclasses import dataclass

from simulator.errors import ConfigError, nearest
from simulator.reports.grouping import NAMING, RunGroup, differing, distinguishing, within
from simulator.reports.names import METHOD
from simulator.reports.options import ReportOptions
from simulator.reports.reading import SEEDS
from simulator.reports.versions import DATA

SCENARIO = ("data", DATA, "partition", "attack", "system.stragglers", "system.client_dropout")
# These are the method's choice, although they stand under `data`.
PREPROCESSING = ("data.normalize", "data.augment", "data.crop_padding", "data.crop_area", "data.mixup_alpha")


def is_scenario(key: str) -> bool:
    """Whether a key says what data the clients hold, or how they misbehave. Only methods in one scenario are ranked."""
    return within(key, SCENARIO) and key not in PREPROCESSING


@dataclass(frozen=True)
class Axes:
    rows: list[str]
    columns: list[str]
    scenario: list[str]
    """The keys of the scenario that differ, wherever they stand."""

    @classmethod
    def of(cls, groups: Sequence[RunGroup], options: ReportOptions) -> "Axes":
        known, given = {METHOD, *(key for group in groups for key in group.settings)}, options.rows + options.columns
        free = [key for key in differing(groups) if not within(key, options.over) and len(_values(groups, key)) > 1]

        def expanded(flag: str, names: Sequence[str]) -> list[str]:
            keys = []
            for name in names:
                if name in SEEDS:
                    raise ConfigError(f"--{flag} {name}: seeds are averaged. To see one alone, use --where {name}=0")
                if not any(within(key, [name]) for key in known):
                    raise ConfigError(f"--{flag} {name}: is no setting of these runs. {nearest(name, known, free)}")
                inner = [key for key in free if within(key, [name]) and key not in (*given, *PREPROCESSING)]
                # An algorithm's own settings are its grid, and no rows of their own.
                inner = [] if name == "algorithm" else inner
                keys += distinguishing(groups, inner, [name] if name in known else []) or [min(known_in(name))]
            return list(dict.fromkeys(keys))

        def known_in(section: str) -> list[str]:
            return [key for key in known if within(key, [section])]

        rows, columns = expanded("rows", options.rows), expanded("columns", options.columns)
        scenario = [key for key in free if is_scenario(key)]
        if not columns:
            chosen = [
                key for key in scenario if key != DATA
            ]  # Versions of the data go in the rows, as those of code do.
            columns = [key for key in distinguishing(groups, chosen, rows) if key not in rows]
        if not rows:
            rows = [METHOD] if set(NAMING).isdisjoint(columns) else distinguishing(groups, scenario)
        return cls([key for key in rows if key not in columns] or ["data"], columns, scenario)

    @property
    def is_transposed(self) -> bool:
        """Whether what is compared stands side by side in a row, and not in a column."""
        if set(NAMING) & set(self.columns):
            return True
        return all(map(is_scenario, self.rows)) and not all(map(is_scenario, self.columns))

    def contest(self, group: RunGroup) -> tuple[str, ...]:
        """Equal for the groups that are compared with each other: those of one column, on the same data."""
        return group.values_of([*(self.rows if self.is_transposed else self.columns), *self.scenario])


def _values(groups: Sequence[RunGroup], key: str) -> set[str]:
    return {group.cell(key) for group in groups}
