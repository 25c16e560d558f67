"""Packing of sequences into blocks of one shape, [steps, lanes], for a scan over the steps.

A lane is one column of a block, and holds sequences end to end. A very long sequence is cut into
chunks, each of which has a lane to itself.
"""

import bisect
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Int32

from copulahmm_jax.data.cores import in_slices

_MIN_LANES = 32
_VECTOR_WIDTH, _TILE_LANES = 8, 64
# With fewer rows than this, neither a second worker nor a second compile pays for itself.
_FEW_ROWS = 2_000
# With more rows than this, padding costs more than compiling for a new shape.
_MANY_ROWS = 50_000
_NEVER_LONG = 256


@dataclass(frozen=True, eq=False)
class Packing:
    """The cell in which each row lies. A sequence runs down one lane of one block."""

    index: Int32[np.ndarray, "blocks steps lanes"]
    """The sorted row position held by each cell, -1 for padding."""
    first: Bool[np.ndarray, "blocks steps lanes"]
    """True where a sequence starts, and on padding."""
    is_cut: bool = False
    """Whether each lane holds one chunk of a sequence and then an empty cell. If the sequence goes
    on in the next lane, that cell is not `first`."""

    def sequences(self) -> tuple[Int32[np.ndarray, "blocks steps lanes"], int]:
        """Return the place of each cell's sequence in its block, and the number of places.

        The sequences are numbered lane by lane, and padding has the last place.
        """
        is_row = self.index >= 0
        by_lane = (self.first & is_row).swapaxes(1, 2)
        counts = by_lane.reshape(len(by_lane), -1).cumsum(1, np.int32).reshape(by_lane.shape)
        spare = round_up(max(int(counts.max()), 1), 2)
        return np.where(is_row, counts.swapaxes(1, 2) - 1, spare).astype(np.int32), spare + 1

    def padded(self, multiple: int) -> "Packing":
        """Return the packing with empty blocks added, up to a multiple of this number."""
        if not len(self.index) % multiple:
            return self
        widths = ((0, -len(self.index) % multiple), (0, 0), (0, 0))
        index = np.pad(self.index, widths, constant_values=-1)
        return Packing(index, np.pad(self.first, widths, constant_values=True), self.is_cut)


class _Pattern(NamedTuple):
    """One way to fill a lane, as (length, copies) pairs, and how many lanes are filled so."""

    contents: list[tuple[int, int]]
    n_lanes: int


class _Plan(NamedTuple):
    """The numbers of blocks, steps and lanes, and how to fill the lanes."""

    shape: tuple[int, int, int]
    patterns: list[_Pattern]


def round_up(n: int, steps_per_doubling: int = 4) -> int:
    """Round `n` up to a grid with this many even steps between two powers of two.

    Similar data then get equal shapes, and share compiled code.
    """
    power = 1 << max(int(n).bit_length() - 1, 0)
    unit = max(power // steps_per_doubling, 1)
    return min(power + math.ceil((n - power) / unit) * unit, 2 * power)


class Chunking(NamedTuple):
    """When to cut sequences into chunks: at this many `rows`, if they fill fewer `lanes`."""

    rows: int
    lanes: int
    longest_chunk: int
    # About how many cells a block of chunks holds.
    cells: int


def pack(
    lengths: Int[np.ndarray, " subjects"], *, cells: int, workers: int, cut: Chunking | None = None
) -> list[Packing]:
    """Pack sequences of these positive lengths, whose rows follow one another.

    A block holds about `cells` cells, and several blocks divide evenly among `workers`.
    There is one `Packing` unless some sequences are far longer than the rest.
    """
    lengths = np.asarray(lengths, np.int64)
    starts = np.cumsum(lengths) - lengths

    def pack_class(lengths: np.ndarray, starts: np.ndarray) -> Packing:
        if cut and lengths[-1] >= cut.rows and lengths.sum() < cut.lanes * lengths[-1]:
            return _cut(lengths, starts, cut.cells, workers, cut.longest_chunk)
        return _place(lengths, starts, _plan(lengths, cells, workers))

    return [
        pack_class(lengths[members], starts[members]) for members in _length_classes(lengths, cells)
    ]


def _cut(
    lengths: Int[np.ndarray, " members"],
    starts: Int[np.ndarray, " members"],
    cells: int,
    workers: int,
    longest: int,
) -> Packing:
    """Cut the sequences into chunks of at most `longest` rows, and give each chunk a lane."""
    # The chunks are joined one after another, so their number should not exceed their length,
    # unless the cache limits that.
    mean = int(lengths.mean())
    rows = int(np.clip(min(round_up(math.isqrt(mean), 1), cells // (4 * _MIN_LANES)), 16, longest))
    counts = -(-lengths // rows)
    blocks, lanes = share_lanes(round_up(counts.sum(), 32), max(_MIN_LANES, cells // rows), workers)
    member = np.repeat(np.arange(len(lengths)), counts)
    begins = (np.arange(counts.sum()) - (np.cumsum(counts) - counts)[member]) * rows
    visit = begins[:, None] + np.arange(rows + 1)
    is_row = visit < lengths[member, None]
    index, first = np.where(is_row, starts[member, None] + visit, -1), ~is_row | (visit == 0)
    index[:, -1] = -1

    def in_blocks(by_chunk: np.ndarray, padding: int) -> np.ndarray:
        by_chunk = np.pad(
            by_chunk, ((0, blocks * lanes - len(member)), (0, 0)), constant_values=padding
        )
        return np.ascontiguousarray(by_chunk.reshape(blocks, lanes, -1).swapaxes(1, 2))

    return Packing(in_blocks(index.astype(np.int32), -1), in_blocks(first, True), is_cut=True)


def pack_batches(
    lengths: Int[np.ndarray, " subjects"], batches: list[np.ndarray], *, cells: int
) -> Packing:
    """Pack each batch of sequences into as many blocks as the others, one batch after another."""
    starts, steps = np.cumsum(lengths) - lengths, round_up(lengths.max())
    batches = [batch[np.argsort(lengths[batch], kind="stable")] for batch in batches]
    fillings = [_fill_lanes(_histogram(lengths[batch]), steps) for batch in batches]
    n_lanes = max(sum(pattern.n_lanes for pattern in patterns) for patterns in fillings)
    blocks, lanes = share_lanes(round_up(n_lanes), max(_MIN_LANES, cells // steps), 1)
    packings = [
        _place(lengths[batch], starts[batch], _Plan((blocks, steps, lanes), patterns))
        for batch, patterns in zip(batches, fillings, strict=True)
    ]
    return Packing(
        np.concatenate([p.index for p in packings]), np.concatenate([p.first for p in packings])
    )


def _histogram(lengths: Int[np.ndarray, " members"]) -> dict[int, int]:
    """Return the number of sequences of each positive length."""
    sizes, counts = np.unique(lengths[lengths > 0], return_counts=True)
    return dict(zip(sizes.tolist(), counts.tolist(), strict=True))


def _length_classes(
    lengths: Int[np.ndarray, " subjects"], cells: int
) -> list[Int[np.ndarray, " members"]]:
    """Group the sequences that will share a number of steps, in ascending order of length."""
    # NumPy sorts short integers by their digits, in linear time.
    members = np.argsort(lengths.astype(np.min_scalar_type(lengths.max())), kind="stable")
    ordered = lengths[members]
    rows_before = np.concatenate([[0], np.cumsum(ordered)])
    # A longer sequence would make every block oversized, or leave too few lanes.
    limit = max(_NEVER_LONG, min(4 * cells, rows_before[-1]) // _MIN_LANES)
    cuts = [len(lengths)]
    while (longest := ordered[cuts[0] - 1]) > limit:
        cut = int(np.searchsorted(ordered, np.clip(limit, longest // 16, longest // 4), "right"))
        if rows_before[cut] < max(_FEW_ROWS, rows_before[cuts[0]] // 8):
            break
        cuts.insert(0, cut)
    return np.split(members, cuts[:-1])


def _plan(lengths: Int[np.ndarray, " members"], cells: int, workers: int) -> _Plan:
    """Return the plan with the roundest number of steps that pads little, or else pads least."""
    n_rows = int(lengths.sum())
    steps_per_doubling, enough_fill = (32, 0.97) if n_rows >= _MANY_ROWS else (8, 0.885)
    histogram, plans = _histogram(lengths), []
    for steps in _step_choices(max(histogram), n_rows, cells, workers):
        patterns = _fill_lanes(histogram, steps)
        n_lanes = sum(pattern.n_lanes for pattern in patterns)
        # Each step costs a few kernels, which a whole tile of lanes pays for better.
        width = max(_TILE_LANES if cells > _FEW_ROWS else _MIN_LANES, cells // steps)
        rounded = round_up(n_lanes, steps_per_doubling)
        if n_lanes < workers or (n_rows < _FEW_ROWS and rounded <= 1.5 * width):
            blocks, lanes = 1, _whole_vectors(rounded)
        else:
            blocks, lanes = share_lanes(rounded, width, workers)
        plans.append(_Plan((blocks, steps, lanes), patterns))
        if n_rows >= enough_fill * blocks * steps * lanes:
            break
    return min(plans, key=lambda plan: math.prod(plan.shape))


def _step_choices(longest: int, n_rows: int, cells: int, workers: int) -> list[int]:
    """Return numbers of steps to try, first those least changed by resampling the subjects."""
    keeps_lanes = n_rows // (_MIN_LANES * (workers if n_rows >= _FEW_ROWS else 1))
    coarse = [round_up(longest, fineness) for fineness in (1, 2)]
    # Deeper lanes let long sequences share one, and take up the slack of whole vectors.
    deep = [round_up(longest * eighths // 8, 8) for eighths in range(8, 21)]
    choices = [
        *(steps for steps in coarse if steps <= min(keeps_lanes, cells // _MIN_LANES)),
        round_up(longest),
        *(steps for steps in deep if steps <= max(keeps_lanes, 1.5 * longest)),
        round_up(longest, 32),
        longest,
    ]
    return list(dict.fromkeys(choices))


def _fill_lanes(histogram: dict[int, int], steps: int) -> list[_Pattern]:
    """Fill lanes by first-fit decreasing, repeating each pattern while its lengths last."""
    left = dict(histogram)
    sizes = sorted(left)
    patterns = []
    while sizes:
        contents, room, below = [], steps, len(sizes)
        while below := bisect.bisect_right(sizes, room, hi=below):
            below -= 1
            size = sizes[below]
            copies = min(left[size], room // size)
            contents.append((size, copies))
            room -= size * copies
        n_lanes = min(left[size] // copies for size, copies in contents)
        patterns.append(_Pattern(contents, n_lanes))
        for size, copies in contents:
            left[size] -= copies * n_lanes
            if not left[size]:
                del sizes[bisect.bisect_left(sizes, size)]
    return patterns


def _whole_vectors(lanes: int) -> int:
    """Round a number of lanes up to whole SIMD vectors, unless it is less than one."""
    return lanes if lanes < _VECTOR_WIDTH else math.ceil(lanes / _VECTOR_WIDTH) * _VECTOR_WIDTH


def share_lanes(n_lanes: int, width: int, workers: int) -> tuple[int, int]:
    """Return the (blocks, lanes) with least padding among those about `width` lanes wide."""
    ideal = n_lanes / (width * workers)
    counts = [workers * n for n in range(max(1, int(ideal / 1.4)), int(ideal * 1.4) + 2)]
    shapes = [(blocks, _whole_vectors(math.ceil(n_lanes / blocks))) for blocks in counts]
    # Sums over rows are faster in whole tiles, which is worth a little padding.
    tiled = [(blocks, math.ceil(lanes / _TILE_LANES) * _TILE_LANES) for blocks, lanes in shapes]
    shapes = [shape for shape in tiled if math.prod(shape) <= 1.04 * n_lanes] or shapes
    narrowest = max(_MIN_LANES, width / 1.5)
    wide_enough = [shape for shape in shapes if shape[1] >= narrowest] or shapes[:1]
    return min(wide_enough, key=lambda shape: (math.prod(shape), abs(shape[1] - width)))


def _place(
    lengths: Int[np.ndarray, " members"], starts: Int[np.ndarray, " members"], plan: _Plan
) -> Packing:
    """Give each sequence its cells. `lengths` is in ascending order."""
    blocks, steps, lanes = plan.shape
    lane, step = np.empty_like(lengths), np.empty_like(lengths)
    next_member: dict[int, int] = {}
    lanes_used = 0
    for contents, n_lanes in plan.patterns:
        depth = 0
        for size, copies in contents:
            member = next_member.get(size, int(np.searchsorted(lengths, size)))
            next_member[size] = member + n_lanes * copies
            chosen = slice(member, next_member[size])
            lane[chosen] = np.repeat(lanes_used + np.arange(n_lanes), copies)
            step[chosen] = np.tile(depth + np.arange(copies) * size, n_lanes)
            depth += size * copies
        lanes_used += n_lanes

    # Dealing the lanes out in turn makes the blocks alike, and leaves none empty. Dealt several at
    # a time, neighbouring rows share a block and so the cache.
    run = _VECTOR_WIDTH if lanes_used >= 8 * _VECTOR_WIDTH * blocks else 1
    turn, block = np.divmod(np.arange(blocks * lanes // run), blocks)
    top_cell = np.add.outer(block * steps * lanes + turn * run, np.arange(run)).ravel()
    first_cell = top_cell[lane] + step * lanes
    index = np.full(blocks * steps * lanes, -1, np.int32)

    def fill(part: slice) -> None:
        before, count = np.cumsum(lengths[part]) - lengths[part], np.arange(lengths[part].sum())
        cells = np.repeat(first_cell[part] - before * lanes, lengths[part])
        rows = np.repeat((starts[part] - before).astype(np.int32), lengths[part])
        rows += count
        cells += np.multiply(count, lanes, out=count)
        index[cells] = rows

    in_slices(fill, len(lengths), index.size)
    first = index < 0
    first[first_cell] = True
    return Packing(index.reshape(plan.shape), first.reshape(plan.shape))
