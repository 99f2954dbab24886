"""The ways to tile each of a local layer's kernels, and what one block of each has to do.

The fields are the kernels' macros, and the sizes here mirror the kernels' shared memory.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from workbench.networks.geometry import Geometry
from workbench.runtime.sizes import ceil_div


class Work(NamedTuple):
    """A launch, before its sum is split."""

    blocks: int
    warps: int
    turns: int  # stages that a block goes through, at most
    sums: int  # that a thread holds
    stage_floats: int
    run: int  # neighbouring weights that are read or written together
    # Of one block in one turn:
    weight_floats: int
    packed_floats: int
    products: float  # of 16 x 8 x 8
    reads: float  # of 128 bytes of shared memory
    # Of the input's gradient alone:
    final_floats: int = 0  # of shared memory, needed after the last turn
    fullness: float = 1  # the mean block's share of `turns`

    def shared_bytes(self, stages: int) -> int:
        return 4 * max(stages * self.stage_floats, self.final_floats)


def _spread(floats: int) -> int:
    return ceil_div(floats - 8, 16) * 16 + 8


def _patch_lines(layer: Geometry, count: int, strip: int) -> int:
    shift = (strip - 1) * layer.stride[1]
    return count + ceil_div(count - 1, layer.window[1]) * ceil_div(shift, 4) * 4 + shift


def _strips(layer: Geometry) -> list[int]:
    """Neighbouring positions are worth taking together only if their windows overlap."""
    overlap = layer.dilation[1] == 1 and layer.stride[1] < layer.window[1] and layer.fan_in < 2**24
    return [n for n in (1, 2, 4, 8) if n == 1 or (overlap and n < 2 * layer.output[1])]


def _teams(size: int, unit: int, tiles: tuple[int, ...]) -> list[tuple[int, int]]:
    """Warps, and tiles for each, along one axis: all that `size` fills more than half of."""
    teams = product((1, 2, 4, 8), tiles)
    return [(w, t) for w, t in teams if w * t * unit < 2 * size or (w, t) == (1, tiles[0])]


def _even_sizes(size: int, most: int) -> list[int]:
    """Tile sizes up to `most` that cut an axis into near-equal parts."""
    return sorted({ceil_div(size, ceil_div(size, tile)) for tile in range(1, most + 1)})


class Forward(NamedTuple):
    strip: int
    warps_f: int
    tiles_f: int
    warps_b: int
    tiles_b: int
    depth: int

    @classmethod
    def choices(cls, layer: Geometry, pitch: int, mixed: bool) -> Iterator["Forward"]:
        down, across = _teams(layer.filters, 16, (1, 2, 4)), _teams(pitch, 8, (1, 2, 4, 8, 16))
        for strip, filters, images, depth in product(_strips(layer), down, across, (16, 32, 64)):
            if filters[1] * images[1] <= (32 if mixed else 16):
                yield cls(strip, *filters, *images, depth)

    def work(self, layer: Geometry, pitch: int) -> Work:
        height, width = 16 * self.warps_f * self.tiles_f, 8 * self.warps_b * self.tiles_b
        strips = layer.output[0] * ceil_div(layer.output[1], self.strip)
        warps, tiles = self.strip * self.warps_f * self.warps_b, self.tiles_f * self.tiles_b
        lines = _patch_lines(layer, self.depth, self.strip)
        return Work(
            blocks=strips * ceil_div(layer.filters, height) * ceil_div(pitch, width),
            warps=warps,
            turns=ceil_div(layer.fan_in, self.depth),
            stage_floats=self.strip * height * (self.depth + 4) + lines * _spread(width),
            sums=4 * tiles,
            run=self.depth,
            weight_floats=self.strip * height * self.depth,
            packed_floats=lines * width,
            products=warps * tiles * self.depth / 8,
            reads=warps * (4 * self.tiles_f + 2 * self.tiles_b) * self.depth / 8,
        )


class Weights(NamedTuple):
    strip: int
    warps_f: int
    tiles_f: int
    warps_k: int
    tiles_k: int

    @classmethod
    def choices(cls, layer: Geometry, pitch: int, mixed: bool) -> Iterator["Weights"]:
        """Blocks are small, as each is soon done, and some must store while others multiply."""
        down = _teams(layer.filters, 16, (1, 2, 4) if mixed else (1, 2))
        across = _teams(layer.fan_in, 8, (2, 4, 6, 8, 12, 14))
        strips, most_tiles = [1] if layer.shared else _strips(layer), 24 if mixed else 16
        for strip, filters, inputs in product(strips, down, across):
            if strip * filters[0] * inputs[0] <= 4 and filters[1] * inputs[1] <= most_tiles:
                yield cls(strip, *filters, *inputs)

    def work(self, layer: Geometry, pitch: int) -> Work:
        height, width = 16 * self.warps_f * self.tiles_f, 8 * self.warps_k * self.tiles_k
        strips = 1 if layer.shared else layer.output[0] * ceil_div(layer.output[1], self.strip)
        warps, tiles = self.strip * self.warps_f * self.warps_k, self.tiles_f * self.tiles_k
        lines = self.strip * height + _patch_lines(layer, width, self.strip)
        return Work(
            blocks=strips * ceil_div(layer.filters, height) * ceil_div(layer.fan_in, width),
            warps=warps,
            turns=ceil_div(pitch, 16) * (layer.positions if layer.shared else 1),
            sums=4 * tiles,
            stage_floats=16 * lines,
            run=width,
            weight_floats=0,
            packed_floats=16 * lines,
            products=2 * warps * tiles,
            reads=2 * warps * (4 * self.tiles_f + 2 * self.tiles_k),
        )


class Input(NamedTuple):
    tile_h: int
    tile_w: int
    warps_h: int
    warps_b: int
    tiles_b: int
    warps_c: int
    tiles_c: int
    depth: int
    warps_f: int

    @classmethod
    def choices(cls, layer: Geometry, pitch: int, mixed: bool) -> Iterator["Input"]:
        # Rows are shared among warps only if each position then has work for all of them.
        shares = {layer.window[0], ceil_div(layer.window[0], layer.stride[0])}
        rows = sorted({(h, min(h, w)) for h in _even_sizes(layer.height, 8) for w in shares})
        images, channels = _teams(pitch, 16, (1, 2)), _teams(layer.channels, 8, (1, 2, 4))
        depths = [depth for depth in (16, 32, 64, 128) if depth == 16 or depth < 2 * layer.filters]
        filters = [(depth, n) for depth in depths for n in (1, 2, 4) if 16 <= depth // n <= 64]
        # A tile much narrower than the window would gather its weights in scraps.
        widths = _even_sizes(layer.width, 9)
        widths = [width for width in widths if width >= min(layer.window[1] - 2, 6, widths[-1])]
        for (height, warps), width in product(rows, widths):
            for down, across, deep in product(images, channels, filters):
                tiles = ceil_div(height, warps) * width * down[1] * across[1]
                if tiles <= 42 and warps * down[0] * across[0] * deep[1] <= 16:
                    yield cls(height, width, warps, *down, *across, *deep)

    def work(self, layer: Geometry, pitch: int) -> Work:
        images, planes = 16 * self.warps_b * self.tiles_b, 8 * self.warps_c * self.tiles_c
        vertical, horizontal = _span(layer, 0, self.tile_h), _span(layer, 1, self.tile_w)
        places, most, mean, part = (a * b for a, b in zip(vertical, horizontal, strict=True))
        row_taps, window = vertical[3], layer.window[0] * layer.window[1]
        as_stored = part == window and part % 2 == 1
        taps = layer.positions * window / (places * mean)  # that a visit uses
        team, steps = self.warps_b * self.warps_c, self.depth / 8
        own_pixels = ceil_div(self.tile_h, self.warps_h) * self.tile_w
        return Work(
            blocks=places * ceil_div(layer.channels, planes) * ceil_div(pitch, images),
            warps=team * self.warps_h * self.warps_f,
            turns=most * ceil_div(layer.filters, self.depth),
            fullness=mean / most,
            stage_floats=self.depth * (_spread(planes * (part | 1)) + _spread(images)),
            final_floats=images * (planes * (self.tile_h * self.tile_w | 1) + 4),
            sums=4 * own_pixels * self.tiles_b * self.tiles_c,
            # Gathered weights come a sector of 8 floats at a time, whatever part of it is wanted.
            weight_floats=self.depth * planes * (part if as_stored else part + 7 * row_taps),
            run=planes * part if as_stored else horizontal[3],
            packed_floats=self.depth * images,
            products=team * taps * self.tiles_b * self.tiles_c * steps,
            reads=team * (4 * self.tiles_b * row_taps + 2 * self.tiles_c * taps) * steps,
        )


@lru_cache(maxsize=64)
def _span(layer: Geometry, axis: int, tile: int) -> tuple[int, int, Any, int]:
    """Tiles along an axis, the most and the mean positions that one visits, and the taps staged."""
    window, stride, dilation = layer.window[axis], layer.stride[axis], layer.dilation[axis]
    tiles, taps = ceil_div(layer.input_shape[1 + axis], tile), min(window, ceil_div(tile, dilation))
    if dilation > tile:
        return tiles, window * ceil_div(tile, stride), window * ceil_div(tile, stride), taps
    touched = min(1 + (window - 1) * dilation / tile, tiles)  # by one position
    most = touching(layer, axis, tile)
    return tiles, most, min(layer.output[axis] * touched / tiles, most), taps


def touching(layer: Geometry, axis: int, pixels: int) -> int:
    """The most positions whose windows reach across so many neighbouring pixels."""
    reach = (layer.window[axis] - 1) * layer.dilation[axis]
    return min(ceil_div(pixels + reach, layer.stride[axis]), layer.output[axis])


class Thin(NamedTuple):
    threads: int
    strip: int
    quads: int
    weight_strip: int
    weight_quads: int
    tile_h: int
    tile_w: int
    input_quads: int

    def blocks(self, layer: Geometry, batch: int) -> tuple[int, int, int]:
        """For y, dW and dx."""
        tiles = ceil_div(layer.height, self.tile_h) * ceil_div(layer.width, self.tile_w)
        return (
            ceil_div(layer.positions, self.strip) * ceil_div(batch, 4 * self.quads),
            ceil_div(layer.positions, self.weight_strip),
            tiles * ceil_div(batch, 4 * self.input_quads),
        )

    def shared_bytes(self, layer: Geometry) -> tuple[int, int]:
        """Going forward and going back."""
        patch, weights = layer.fan_in + 1 | 1, layer.filters * (layer.fan_in + 1) | 1
        places = touching(layer, 0, self.tile_h) * touching(layer, 1, self.tile_w)
        fours = max(self.weight_strip * self.weight_quads, places * self.input_quads)
        forward = self.strip * (16 * self.quads * patch + 4 * weights)
        return forward, 16 * fours * (patch + (layer.filters | 1))
