"""A profile's events in lanes, one per stream or thread, and as a trace file for Perfetto."""

import json
from collections.abc import Iterator

import pandas as pd

from workbench.profiling.names import short_name
from workbench.profiling.table import Profile

_PLACES = {"gpu": ("device", "stream"), "cpu": ("thread",), "api": ("thread",)}


def lanes(prof: Profile, details: bool = True) -> dict[str, pd.DataFrame]:
    """The events of each stream, then of each thread, by the lane's label."""
    events = prof.events
    if events is None or events.empty:
        raise ValueError("This profile has no timestamps: it is empty, or was read from a log.")
    found = {}
    shown = events if details else events[["section", "name", "start_ns", "end_ns"]]
    for section, places in _PLACES.items():
        keys = ["section", *(place for place in places if place in events)]
        here = events.section == section
        by = [events[key][here] for key in keys]
        for values, lane in shown[here].groupby(by, observed=True, dropna=False):
            place = ", ".join(f"{key} {value}" for key, value in zip(keys[1:], values[1:]))
            found[f"{section.upper()} {place}".strip()] = lane
    return found


def trace(lanes: dict[str, pd.DataFrame]) -> Iterator[bytes]:
    """A file in Chrome's trace event format."""
    origin = min(lane.start_ns.min() for lane in lanes.values())
    yield b'{"displayTimeUnit": "ns", "traceEvents": ['
    for number, (label, lane) in enumerate(lanes.items(), start=1):
        title = {"ph": "M", "pid": number, "name": "process_name", "args": {"name": label}}
        yield b",\n" * (number > 1) + json.dumps(title).encode()
        short = {name: short_name(name) for name in lane["name"].unique()}
        details = lane.columns.difference(["section", "device", "stream", "thread"], sort=False)
        free_from: list[int] = []  # Perfetto drops events that overlap in a row, so rows are added
        for values in lane[details].sort_values("start_ns").itertuples(index=False):
            event = dict(zip(details, values))
            start, end = event.pop("start_ns"), event.pop("end_ns")
            row = next((i for i, time in enumerate(free_from) if time <= start), len(free_from))
            free_from[row : row + 1] = [end]
            args = {key: value for key, value in event.items() if not pd.isna(value) and value}
            if "bytes" in args and end > start:
                args["GB/s"] = args["bytes"] / (end - start)
            place = {"ph": "X", "pid": number, "tid": 1000 * number + row}
            times = {"ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
            entry = {"name": short[event["name"]], **place, **times, "args": args}
            yield b",\n" + json.dumps(entry, default=int).encode()
    yield b"]}\n"
