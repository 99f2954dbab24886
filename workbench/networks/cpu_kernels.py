"""A layer's three products on the CPU, a tile of the patch matrix at a time.

Arrays have the batch as their last axis, so a tap of the window is one run of memory. A column of
the patch matrix is a (position, image) pair, and its rows are the taps of every channel.
"""

import numpy as np

from workbench.networks.geometry import Geometry, Pair
from workbench.runtime.cpu_vectors import full, load, store, transpose
from workbench.training.cpu import ZERO, helper, kernel, multiply

FORWARD, DWEIGHT, DX = range(3)
# A tile stays in the level 2 cache. These sizes alone fix the order of every sum.
TAPS, COLUMNS, FILTERS = 512, 64, 24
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

    `image` is (pixels, batch), `weight` (sets, filters, taps) and `output` (filters, columns).
    """
    per_set = output.shape[1] // len(weight)
    tall, wide = np.empty((TAPS, COLUMNS), np.float32), np.empty((COLUMNS, TAPS + 16), np.float32)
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
                _exchange(layer, image, patch, top, left, False)
            if role == DWEIGHT:
                transpose(patch, flipped)
            for first in range(filters[0], filters[1], FILTERS):
                last = min(first + FILTERS, filters[1])
                w, y = weight[owner, first:last, top:bottom], output[first:last, left:right]
                if role == FORWARD:
                    multiply(w, patch, y, top > 0)
                elif role == DWEIGHT:
                    multiply(y, flipped, dweight[owner, first:last, top:bottom], add or part > 0)
                else:
                    multiply(y.T, w, flipped, first > 0)
            if role == DX:
                transpose(flipped, patch)
                _exchange(layer, image, patch, top, left, True)


@helper
def _exchange(
    layer: Geometry, image: np.ndarray, patch: np.ndarray, top: int, left: int, back: bool
) -> None:
    """Fills a tile of the patch matrix from the image, or adds it back."""
    zero, batch, (kh, kw) = full(ZERO, _RUN), image.shape[1], layer.window
    for position in range(left // batch, (left + patch.shape[1] - 1) // batch + 1):
        shift = position * batch - left  # from an image's number to its column in the tile
        first, last = max(0, -shift), min(batch, patch.shape[1] - shift)
        ragged = last - (last - first) % _RUN
        i, j = divmod(position, layer.output[1])
        c, u, v = top // (kh * kw), top // kw % kh, top % kw
        for tap in range(len(patch)):
            row = i * layer.stride[0] + u * layer.dilation[0] - layer.padding[0]
            column = j * layer.stride[1] + v * layer.dilation[1] - layer.padding[1]
            pixel = (c * layer.height + row) * layer.width + column
            inside = 0 <= row < layer.height and 0 <= column < layer.width
            if not back:
                for n in range(first, ragged, _RUN):
                    store(patch, tap, n + shift, load(image, pixel, n, zero) if inside else zero, 1)
                for n in range(ragged, last):
                    patch[tap, n + shift] = image[pixel, n] if inside else ZERO
            elif inside:
                for n in range(first, ragged, _RUN):
                    total = load(image, pixel, n, zero) + load(patch, tap, n + shift, zero)
                    store(image, pixel, n, total, 1)
                for n in range(ragged, last):
                    image[pixel, n] += patch[tap, n + shift]
            v += 1
            if v == kw:
                c, u, v = (c, u + 1, 0) if u + 1 < kh else (c + 1, 0, 0)
