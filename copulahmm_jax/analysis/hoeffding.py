"""Hoeffding's test of independence, which detects any dependence, monotone or not."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Literal, SupportsFloat

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

from copulahmm_jax.errors import DataError
from copulahmm_jax.model.tracing import check_not_traced

# Each value's place among the distinct values, from 0.
_Levels = Int[np.ndarray, " n"]

_FEWEST_PAIRS = 5
# Shuffles whose statistic equals the observed one but for rounding count as at least as large.
_ROUNDING = 1e-13


@dataclasses.dataclass(frozen=True)
class HoeffdingResult:
    """The outcome of `hoeffding_test`.

    Attributes:
        statistic: 30 times Hoeffding's D, as in R's Hmisc: near 0 under independence, and 1 for
            a monotone relation without ties.
        pvalue: The chance of a statistic this large under independence, by `method`.
        n: The number of complete pairs, which are the ones used.
        method: "limit" or "permutation".
        limit_pvalue: The p-value from the limit distribution, whatever `method` is. Ties void it.
        n_incomplete: The number of pairs left out because a value was missing.
    """

    statistic: float
    pvalue: float
    n: int
    method: Literal["limit", "permutation"]
    limit_pvalue: float
    n_incomplete: int


def hoeffding_test(
    x: ArrayLike,
    y: ArrayLike,
    *,
    method: Literal["auto", "limit", "permutation"] = "auto",
    permutations: int = 999,
    seed: int = 0,
) -> HoeffdingResult:
    r"""Test whether `x` and `y` are independent. The pairs must be independent of each other.

    With midranks $R$ and $S$, and $Q_i - 1$ the number of points below and to the left of point
    $i$ (a tie counts 1/2 in each coordinate), the statistic of Hoeffding (1948) is

    $$30 \frac{(n-2)(n-3) \sum (Q-1)(Q-2) + \sum (R-1)(R-2)(S-1)(S-2)
    - 2(n-2) \sum (R-2)(S-2)(Q-1)}{n(n-1)(n-2)(n-3)(n-4)}.$$

    Args:
        x: A list, an array, or a pandas or polars series. Pairs with a missing value are left out.
        y: The same, paired with `x` by position.
        method: "limit" uses the large-sample distribution of Blum, Kiefer and Rosenblatt (1961),
            which does not hold with ties. "permutation" shuffles the pairing. "auto" shuffles if
            there are ties.
        permutations: The number of shuffles; the p-value is at least 1 / (permutations + 1). Each
            costs O(n log n), or much less if both variables take few distinct values.
        seed: Fixes the shuffles.

    Raises:
        DataError: For text, unequal lengths, under five complete pairs or a constant variable.
    """
    check_not_traced("hoeffding_test", x, y)
    if method not in ("auto", "limit", "permutation"):
        raise ValueError(f"method is {method!r}. Use 'auto', 'limit' or 'permutation'.")
    if not isinstance(permutations, int | np.integer) or permutations < 1:
        raise ValueError(f"permutations is {permutations!r}. Use a whole number, such as 999.")
    first, second, n_incomplete = _complete_levels(x, y)
    n = len(first)
    sweep = _Sweep(first, second)
    statistic = sweep.statistic(sweep.coarse)
    pvalue = limit_pvalue = _limit_survival(0.5 * math.pi**4 * (n * statistic / 30 + 1 / 36))

    if method == "auto":
        method = "permutation" if sweep.coarse.max() + 1 < n else "limit"
    if method == "permutation":
        shuffled = _shuffled_statistics(sweep, permutations, np.random.default_rng(seed))
        as_large = sum(value >= statistic - _ROUNDING for value in shuffled)
        pvalue = (1 + as_large) / (1 + int(permutations))
    return HoeffdingResult(statistic, pvalue, n, method, limit_pvalue, n_incomplete)


def _complete_levels(x: ArrayLike, y: ArrayLike) -> tuple[_Levels, _Levels, int]:
    """Return the levels of the complete pairs, and the number of other pairs."""
    (x, x_missing), (y, y_missing) = _read_variable("x", x), _read_variable("y", y)
    if len(x) != len(y):
        raise DataError(
            f"x has {len(x)} values and y has {len(y)}. They are paired by position: pass two "
            "columns of one table, and keep missing values in place as NaN."
        )
    complete = ~(x_missing | y_missing)
    n = int(complete.sum())
    if n < _FEWEST_PAIRS:
        raise DataError(
            f"Only {n} of the {len(x)} pairs are complete, and Hoeffding's D needs "
            f"{_FEWEST_PAIRS}. Pass more rows."
        )
    levels = []
    for name, values in (("x", x), ("y", y)):
        distinct, level = np.unique(values[complete], return_inverse=True)
        if len(distinct) == 1:
            raise DataError(
                f"{name} is {distinct[0]} in every complete pair, so there is no dependence to "
                "test. Choose a column or a set of rows in which it varies."
            )
        levels.append(level.astype(np.int64))
    return levels[0], levels[1], len(x) - n


def _read_variable(
    name: str, values: ArrayLike
) -> tuple[Shaped[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    """Return the values as a sortable array, and which of them are missing."""
    try:
        array = np.asarray(values)
    except ValueError:  # Rows of unequal length: the check of each cell names the first.
        array = np.asarray(values, dtype=object)
    if array.ndim != 1:
        raise DataError(f"{name} has shape {array.shape}. Pass one column, as a list or a series.")
    if array.dtype.kind not in "biufmM":
        cells = np.asarray(values, dtype=object)
        array = np.array([_read_number(name, row, cell) for row, cell in enumerate(cells)], float)
    missing = np.isnan(array)
    if isinstance(values, np.ma.MaskedArray):
        missing |= np.ma.getmaskarray(values)
    return array, missing


def _read_number(name: str, row: int, cell: object) -> float:
    # Known by name, so that pandas need not be imported.
    if cell is None or type(cell).__name__ in ("NAType", "NaTType"):
        return math.nan
    if isinstance(cell, SupportsFloat) and not isinstance(cell, str | bytes):
        with contextlib.suppress(TypeError, ValueError):
            return float(cell)
    raise DataError(
        f"{name} holds {cell!r} at position {row}, which is not a number. Convert the column to "
        "numbers, coding ordered categories as 0, 1, 2, ... and missing values as NaN."
    )


def _midranks(counts: Int[np.ndarray, " levels"]) -> Float[np.ndarray, " levels"]:
    return np.cumsum(counts) - 0.5 * (counts - 1)


def _statistic(
    n: int,
    r: Float[np.ndarray, "..."],
    s: Float[np.ndarray, "..."],
    below: Float[np.ndarray, "..."],
    repeats: Int[np.ndarray, "..."] | int = 1,
) -> float:
    """Return 30 D from the midranks and `below` = Q - 1, of points that occur `repeats` times."""
    terms = float((n - 2) * (n - 3)) * below * (below - 1) + (r - 2) * (s - 2) * (
        (r - 1) * (s - 1) - 2.0 * (n - 2) * below
    )
    return 30 * float(np.sum(repeats * terms)) / math.perm(n, 5)


class _Sweep:
    """Computes the statistic for any pairing of two fixed sets of values, in O(n log n).

    `coarse` is the variable with fewer levels. Points are sorted by `fine`, then split on each bit
    of `coarse` from the top (a wavelet matrix): a point with a 1 exceeds the earlier 0s among the
    points that share its higher bits. Counting all earlier 0s instead adds an amount that does not
    depend on the pairing, and one pass over values in falling order measures it.
    """

    def __init__(self, first: _Levels, second: _Levels):
        self.coarse, self.fine = sorted((first, second), key=lambda levels: int(levels.max()))
        self.coarse_counts, self.fine_counts = np.bincount(self.coarse), np.bincount(self.fine)
        self.coarse_ranks, self.fine_ranks = map(_midranks, (self.coarse_counts, self.fine_counts))
        self._bits = int(self.coarse.max()).bit_length()
        self._positions = np.arange(len(first))

        fine_starts = np.repeat(np.cumsum(self.fine_counts) - self.fine_counts, self.fine_counts)
        self._earlier_fine_ties = self._positions - fine_starts
        levels, surplus = self._split(np.sort(self.coarse)[::-1], np.zeros(len(first)))
        starts, lengths = _runs(levels)
        earlier_coarse_ties = self._positions - np.repeat(starts, lengths)
        self._correction = 0.5 * earlier_coarse_ties - surplus
        self._final_coarse_ranks = self.coarse_ranks[levels]

    def _split(
        self, keys: _Levels, below: Float[np.ndarray, " n"]
    ) -> tuple[_Levels, Float[np.ndarray, " n"]]:
        """Return the keys split on each bit in turn, with their earlier 0s added to `below`."""
        for bit in reversed(range(self._bits)):
            is_one = (keys & (1 << bit)) != 0
            zeros, ones = np.flatnonzero(~is_one), np.flatnonzero(is_one)
            order = np.concatenate([zeros, ones])
            keys, below = keys[order], below[order]
            below[len(zeros) :] += ones - self._positions[: len(ones)]
        return keys, below

    def statistic(self, coarse: _Levels) -> float:
        """Return 30 D when `fine` is paired with this arrangement of the coarse values."""
        keys = np.sort(self.fine << self._bits | coarse)
        _, copies = _runs(keys)
        # The splits count an earlier point tied in `fine` in full, and an equal point not at all.
        for_ties = 0.25 * (np.repeat(copies, copies) - 1) - 0.5 * self._earlier_fine_ties
        keys, below = self._split(keys, for_ties)
        fine_ranks = self.fine_ranks[keys >> self._bits]
        return _statistic(len(keys), fine_ranks, self._final_coarse_ranks, below + self._correction)


def _runs(values: _Levels) -> tuple[Int[np.ndarray, " runs"], Int[np.ndarray, " runs"]]:
    """Return the start and the length of each run of equal values."""
    edges = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1], [True]]))
    return edges[:-1], np.diff(edges)


def _shuffled_statistics(sweep: _Sweep, count: int, rng: np.random.Generator) -> Iterator[float]:
    """Yield the statistic of `count` random pairings."""
    n = len(sweep.coarse)
    if len(sweep.fine_counts) * len(sweep.coarse_counts) > n:
        for _ in range(count):
            yield sweep.statistic(rng.permutation(sweep.coarse))
        return

    # With fewer cells than points, it is cheaper to draw a shuffle's table of counts directly.
    from scipy.stats import random_table

    tables = random_table(sweep.fine_counts, sweep.coarse_counts)
    for _ in range(count):
        table = tables.rvs(method="patefield", random_state=rng)
        to_the_left = np.cumsum(table, axis=0) - 0.5 * table
        below = np.cumsum(to_the_left, axis=1) - 0.5 * to_the_left - 0.25
        yield _statistic(n, sweep.fine_ranks[:, None], sweep.coarse_ranks, below, table)


def _limit_survival(t: float) -> float:
    r"""Return $P(T > t)$ for $T = \sum_{j,k} \chi^2_1 / (2 j^2 k^2)$, to relative accuracy.

    It inverts $E e^{sT} = \prod (1 - s/(jk)^2)^{-1/2}$ along a ray that starts near the saddle
    point and leans to the right, where the integrand decays instead of oscillating.
    """
    from scipy.integrate import quad

    if t < 0.15:  # The distribution has no mass to speak of here.
        return 1.0
    products = np.arange(1, 301)
    ways = np.sum(products[:, None] % products == 0, axis=1)
    weights = 1.0 / products**2
    # The terms with jk > 300 enter through their mean and variance.
    rest_mean = (math.pi**4 / 36 - ways @ weights) / 2
    rest_variance = (math.pi**8 / 8100 - ways @ weights**2) / 2
    start, direction = t / (1 + t), np.exp(1j * math.pi / 3) / t

    def integrand(distance: float) -> float:
        s = start + distance * direction
        log_transform = -0.5 * ways @ np.log(1 - s * weights) + s * rest_mean
        log_transform += 0.5 * s * s * rest_variance
        return (np.exp(log_transform - (s - start) * t) * direction / s).imag

    integral = quad(integrand, 0, 90, epsabs=0, epsrel=1e-9, limit=200)[0]
    return min(1.0, math.exp(-start * t) * integral / math.pi)
