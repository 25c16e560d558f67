"""Wall-clock timing on a noisy machine."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Timing(NamedTuple):
    value: float
    first: float
    warm: float


def side_by_side(calls: dict[str, Callable[[], float]], seconds: float) -> dict[str, Timing]:
    """Each call's first time, and its median over three interleaved rounds of `seconds` in all."""
    firsts = {name: _timed(call) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(3):
        for name, call in calls.items():
            deadline = time.perf_counter() + seconds / 3
            while not times[name] or (time.perf_counter() < deadline and sum(times[name]) < 5):
                times[name].append(_timed(call)[1])
    return {
        name: Timing(value() if callable(value) else value, first, float(np.median(times[name])))
        for name, (value, first) in firsts.items()
    }


def _timed(call: Callable[[], float]) -> tuple[float, float]:
    began = time.perf_counter()
    result = call()
    return result, time.perf_counter() - began
