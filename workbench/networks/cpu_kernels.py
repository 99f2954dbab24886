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
    x, weight, output, dweight, dx = arrays
    pixels, patch = np.empty(weight.shape[2], np.int32), np.empty(weight.shape[2], np.float32)
    size = len(x) if role == DX else len(weight)
    step = 4 * -(-size // (4 * tasks))  # so that the groups of four do not depend on the threads
    share = range(task * step, min(size, (task + 1) * step))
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
        rest = images.start
        while layer.filters == 1 and not padded and rest + 4 <= images.stop:
            _four_images(role, arrays, rest, np.uint64(p), pixels)  # no other filter wants a copy
            rest += 4
        for n in range(rest, images.stop):
            for t, pixel in enumerate(pixels):
                patch[t] = x[n, np.uint32(pixel)] if role != DX and pixel >= 0 else ZERO
            for f in range(layer.filters):
                g, total = output[n, f, p], ZERO
                for t in range(len(patch)):
                    if role == FORWARD:
                        total += weight[p, f, t] * patch[t]
                    elif role == DWEIGHT:
                        dweight[p, f, t] += g * patch[t]
                    else:
                        patch[t] += g * weight[p, f, t]
                if role == FORWARD:
                    output[n, f, p] = total
            for t in range(len(patch) if role == DX else 0):
                if pixels[t] >= 0:
                    dx[n, np.uint32(pixels[t])] += patch[t]


@helper
def _four_images(role: int, arrays: Any, n: int, p: Any, pixels: np.ndarray) -> None:
    """One filter, whose every weight is loaded once for the four."""
    x, weight, y, dweight, dx = arrays
    a, b, c, d = np.uint64(n), np.uint64(n + 1), np.uint64(n + 2), np.uint64(n + 3)
    g = ZERO, ZERO, ZERO, ZERO
    if role != FORWARD:
        g = y[a, 0, p], y[b, 0, p], y[c, 0, p], y[d, 0, p]
    for t in range(len(pixels)):
        w, i = weight[p, 0, t], np.uint32(pixels[t])
        if role == FORWARD:
            g = g[0] + w * x[a, i], g[1] + w * x[b, i], g[2] + w * x[c, i], g[3] + w * x[d, i]
        elif role == DWEIGHT:
            dweight[p, 0, t] += g[0] * x[a, i] + g[1] * x[b, i] + g[2] * x[c, i] + g[3] * x[d, i]
        else:
            for k in range(4):
                dx[np.uint64(n + k), i] += w * g[k]
    if role == FORWARD:
        y[a, 0, p], y[b, 0, p], y[c, 0, p], y[d, 0, p] = g
