"""Cuts a count into parts."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def spans(stop: int, size: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]
