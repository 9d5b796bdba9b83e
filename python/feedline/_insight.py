"""What an iterator reports: its statistics, and its state as text."""

from __future__ import annotations

import json
import operator
from typing import Any, NamedTuple

from ._errors import StateError


class StageStats(NamedTuple):
    """One stage's totals. `seconds` is its own work, summed over threads; `waits` is time spent on its inputs."""

    name: str
    elements: int
    seconds: float
    waits: float
    threads: int


class Stats:
    """Where an iterator's time has gone. It prints as a table.

    Attributes:
        stages: Each stage's totals, from the sources on.
        bottleneck: The name of the stage whose own work takes longest, given its threads.
        waited: The seconds that the loop has spent waiting for data.
        elapsed: The seconds from the first request for data to the latest.
    """

    def __init__(
        self,
        stages: list[tuple[str, int, float, float, int]],
        bottleneck: str | None,
        waited: float,
        elapsed: float,
        table: str,
    ) -> None:
        self.stages = [StageStats(*stage) for stage in stages]
        self.bottleneck, self.waited, self.elapsed, self._table = bottleneck, waited, elapsed, table

    def __repr__(self) -> str:
        return self._table


def state_text(state: Any) -> str:
    """A checkpoint library may have turned the state's numbers into arrays, so those are turned back."""
    try:
        return json.dumps(state, default=operator.methodcaller("tolist"))
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise StateError(f"this is not a state from state_dict(): {error}.") from None
