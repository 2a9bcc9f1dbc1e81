"""Reading a run's damaged files."""

import pytest

from simulator.runs.folder import config_fault
from simulator.runs.summary import read_metrics


def test_a_config_that_is_nested_too_deeply_counts_as_garbled(tmp_path):
    (tmp_path / "config.yaml").write_text("- " * 100_000)
    assert "garbled" in config_fault(tmp_path)


@pytest.mark.parametrize("middle", ["", "\n", '{"round": 2\n"loss": 1}\n', '{"round": 2}, {"round": 9}\n', "\0\0\n"])
def test_only_whole_lines_of_metrics_count(tmp_path, middle):
    (tmp_path / "metrics.jsonl").write_text(f'{{"round": 1}}\r\n{middle}{{"round": 3}}\n')
    assert read_metrics(tmp_path) == [{"round": 1}, {"round": 3}]
