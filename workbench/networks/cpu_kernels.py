"""A layer's three products on the CPU, a tile of the patch matrix at a time.

For `walk`, arrays have the batch as their last axis, so a tap of the window is one run of memory. A
column of the patch matrix is a (position, image) pair, and its rows are the taps of every channel.
"""

from typing import Any

import numpy as np

from workbench.networks.geometry import Geometry, Pair
from workbench.runtime.cpu_vectors import full, load, store, transpose
from workbench.training.cpu import ZERO, helper, kernel, multiply

FORWARD, DWEIGHT, DX = range(3)
# A tile stays in the level 2 cache. These sizes alone fix the order of every sum.
TAPS, COLUMNS, FILTERS = 512, 64, 96
_RUN = 8


@kernel
def walk(
    role: int,
    layer: Geometry,
    image: np.ndarray,
    weight: np.ndarray,
    output: np.ndarray,
    dweight: np.ndarray,
    add: bool,
    tiles: Pair,
    filters: Pair,
    taps: Pair,
) -> None:
    """Writes `output`, writes or adds to `dweight`, or adds to `image`, over these ranges.

    `image` is (channels * height, width * batch), `weight` is (sets, filters, taps), with one set
    or a set for each position, and `output` is (filters, columns).
    """
    per_set = output.shape[1] // len(weight)
    height, width = min(TAPS, weight.shape[2]), min(COLUMNS, per_set)
    tall, wide = np.empty((height, width), np.float32), np.empty((width, height + 16), np.float32)
    for tile in range(tiles[0], tiles[1]):
        owner, part = divmod(tile, -(-per_set // COLUMNS))
        left = owner * per_set + part * COLUMNS
        right = min(left + COLUMNS, (owner + 1) * per_set)
        for start in range(taps[0] - taps[0] % TAPS, taps[1], TAPS):
            top, bottom = max(start, taps[0]), min(start + TAPS, taps[1])
            patch, flipped = (
                tall[: bottom - top, : right - left],
                wide[: right - left, : bottom - top],
            )
            if role != DX:
                _exchange(role, layer, image, patch, top, left)
            if role == DWEIGHT:
                transpose(patch, flipped)
            for first in range(filters[0], filters[1], FILTERS):
                last = min(first + FILTERS, filters[1])
                w, y = weight[owner, first:last, top:bottom], output[first:last, left:right]
                if role == FORWARD:
                    a, b, out, adding = w, patch, y, top > 0
                elif role == DWEIGHT:
                    out = dweight[owner, first:last, top:bottom]
                    a, b, adding = y, flipped, add or part > 0
                else:
                    a, b, out, adding = w.T, y, patch, first > 0
                multiply(a, b, out, adding)  # in one place, so that it is compiled once
            if role == DX:
                _exchange(role, layer, image, patch, top, left)


@helper
def _exchange(
    role: int, layer: Geometry, image: np.ndarray, patch: np.ndarray, top: int, left: int
) -> None:
    """Fills a tile of the patch matrix from the image, or adds it back."""
    zero, (kh, kw), line = full(ZERO, _RUN), layer.window, image.shape[1]
    batch, start = line // layer.width, 0
    while start < patch.shape[1]:
        position, n = divmod(left + start, batch)
        i, j = divmod(position, layer.output[1])
        # At a stride of 1, a run goes on through the positions of a row.
        reach = layer.output[1] - j if layer.stride[1] == 1 else 1
        stop = min(patch.shape[1], start + reach * batch - n)
        c, u, v = top // (kh * kw), top // kw % kh, top % kw
        for tap in range(len(patch)):
            down = i * layer.stride[0] + u * layer.dilation[0] - layer.padding[0]
            across = j * layer.stride[1] + v * layer.dilation[1] - layer.padding[1]
            row, shift = c * layer.height + down, across * batch + n - start
            first, last = max(start, -shift), min(stop, line - shift)
            if first >= last or not 0 <= down < layer.height:
                first = last = start
            ragged = last - (last - first) % _RUN
            if role == DX:
                for t in range(first, ragged, _RUN):
                    total = load(image, row, t + shift, zero) + load(patch, tap, t, zero)
                    store(image, row, t + shift, total, 1)
                for t in range(ragged, last):
                    image[row, t + shift] += patch[tap, t]
            else:
                for t in range(first, ragged, _RUN):
                    store(patch, tap, t, load(image, row, t + shift, zero), 1)
                for t in range(ragged, last):
                    patch[tap, t] = image[row, t + shift]
                if last - first < stop - start:
                    patch[tap, start:first] = patch[tap, last:stop] = ZERO
            v += 1
            if v == kw:
                c, u, v = (c, u + 1, 0) if u + 1 < kh else (c + 1, 0, 0)
        start = stop


@kernel
def walk_directly(
    role: int, layer: Geometry, arrays: Any, add: bool, task: int, tasks: int
) -> None:
    """`walk` with the batch first, a patch at a time. Windows overlap, so dx is shared by image."""
    x, weight, _, dweight, dx = arrays
    pixels, patch = np.empty(weight.shape[2], np.int32), np.empty(weight.shape[2], np.float32)
    size = len(x) if role == DX else len(weight)
    share = range(size * task // tasks, size * (task + 1) // tasks)
    images, positions = (share, range(len(weight))) if role == DX else (range(len(x)), share)
    for p in positions:
        (i, j), tap, padded = divmod(p, layer.output[1]), 0, False
        for c in range(layer.channels):
            for u in range(layer.window[0]):
                down = i * layer.stride[0] + u * layer.dilation[0] - layer.padding[0]
                for v in range(layer.window[1]):
                    across = j * layer.stride[1] + v * layer.dilation[1] - layer.padding[1]
                    inside = 0 <= down < layer.height and 0 <= across < layer.width
                    pixels[tap] = (c * layer.height + down) * layer.width + across if inside else -1
                    tap, padded = tap + 1, padded or not inside
        if role == DWEIGHT and not add:
            dweight[p].fill(0)
        if layer.filters == 1 and not padded:  # a copy of the patch would be used only once
            for n in images:
                _apply(role, arrays, np.uint64(n), 0, np.uint64(p), x[n], dx[n], pixels)
            continue
        for n in images:
            for t, pixel in enumerate(pixels):
                patch[t] = x[n, np.uint32(pixel)] if role != DX and pixel >= 0 else ZERO
            for f in range(layer.filters):
                _apply(role, arrays, np.uint64(n), f, np.uint64(p), patch, patch, None)
            for t in range(len(patch) if role == DX else 0):
                if pixels[t] >= 0:
                    dx[n, np.uint32(pixels[t])] += patch[t]


@helper
def _apply(role: int, arrays: Any, n: Any, f: int, p: Any, x: Any, dx: Any, pixels: Any) -> None:
    """One filter and one patch, which is `x[pixels]`, or all of `x`."""
    _, weight, output, dweight, _ = arrays
    g, total = output[n, f, p], ZERO
    for t in range(weight.shape[2]):
        at = t if pixels is None else np.uint32(pixels[t])
        if role == FORWARD:
            total += weight[p, f, t] * x[at]
        elif role == DWEIGHT:
            dweight[p, f, t] += g * x[at]
        else:
            dx[at] += g * weight[p, f, t]
    if role == FORWARD:
        output[n, f, p] = total
