"""Metrics as TensorBoard events."""

import time
from pathlib import Path
from typing import Any

from simulator.runs.files import Appender


class Events:
    """Written directly: TensorBoard's own writer has a thread, which would hide a full disk."""

    def __init__(self, folder: Path, done: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event = Event
        self._file = Appender(folder / f"events.out.tfevents.{time.time():.6f}")
        self._records = RecordWriter(self._file)
        self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        # This makes TensorBoard forget what a killed run wrote after its last checkpoint.
        restart = Event(wall_time=time.time(), step=done + 1, session_log=SessionLog(status=SessionLog.START))
        self._records.write(restart.SerializeToString())

    def write(self, metrics: dict[str, Any]) -> None:
        event = self._event(wall_time=time.time(), step=metrics["round"])
        for tag, value in metrics.items():
            if "/" in tag and value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        self._records.write(event.SerializeToString())

    def close(self) -> None:
        self._file.close()
