"""The quick ways to read a run's files give what the careful ways give."""

import pytest
import yaml

from simulator.errors import ConfigError
from simulator.runs.summary import read_metrics
from simulator.runs.yaml_limits import read_yaml


@pytest.mark.parametrize("value", ["Größe 🙂", "a\udcffb", "1e-3", 1e-3, [[1]] * 2, [[k] for k in range(200)]])
def test_a_config_is_read_as_it_was_written(tmp_path, value):
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump({"key": value}, allow_unicode=True), "utf-8")
    assert read_yaml(file) == {"key": value}


def test_a_depth_that_would_crash_libyaml_is_refused(tmp_path):
    (file := tmp_path / "config.yaml").write_text("- " * 100_000)
    with pytest.raises(ConfigError, match="nested too deeply"):
        read_yaml(file)


@pytest.mark.parametrize("middle", ["", "\n", '{"round": 2\n"loss": 1}\n', '{"round": 2}, {"round": 9}\n', "\0\0\n"])
def test_only_whole_lines_of_metrics_count(tmp_path, middle):
    (tmp_path / "metrics.jsonl").write_text(f'{{"round": 1}}\r\n{middle}{{"round": 3}}\n')
    assert read_metrics(tmp_path) == [{"round": 1}, {"round": 3}]
