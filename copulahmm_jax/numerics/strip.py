r"""The probability of a box with a narrow side, under a standard bivariate normal law.

Along the narrow side, let $g(u)$ be the density integrated across the box, and $e_c(u)$ and
$e_d(u)$ the density on its two long edges. Then $g' = -ug - \rho(e_d - e_c)$ and
$e_d' = -e_d (u - \rho d) / (1 - \rho^2)$, so their Taylor coefficients follow by arithmetic alone.
Whole days and other fine grids give such boxes.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from copulahmm_jax.numerics.elementary import log
from copulahmm_jax.numerics.logspace import Mask, Values
from copulahmm_jax.numerics.normal import LOG_ROOT_TWO_PI, scaled_normal_interval
from copulahmm_jax.numerics.sums import stored

ORDER = 14
# The boxes on which the series fails are gathered in batches of this size.
BATCH = 32
# On fewer boxes than this the series saves less time than it takes to compile.
FEWEST = 1024
OfBoxes = Callable[..., list[Values]]


def by_series(exact: OfBoxes, count: int) -> OfBoxes:
    """`exact`, which gives `count` of the results of `log_strip`, run only where that fails."""

    @custom_vmap
    def of_boxes(*box: Values) -> list[Values]:
        if box[0].size < FEWEST:
            return exact(*box)
        flat = [entry.ravel() for entry in box]
        is_sound, results = log_strip(flat)
        return [r.reshape(box[0].shape) for r in _patched(results[:count], is_sound, exact, flat)]

    @of_boxes.def_vmap
    def _(size: int, is_batched: Sequence[bool], *box: Values) -> tuple[list[Values], list[bool]]:
        each = zip(box, is_batched, strict=True)
        whole = [entry if has else lax.broadcast(entry, (size,)) for entry, has in each]
        return of_boxes(*whole), [True] * count

    return of_boxes


def log_strip(box: Sequence[Values]) -> tuple[Mask, list[Values]]:
    """Where the series has converged; and log P, then its slopes in the five entries of `box`."""
    *ends, correlation = box
    is_turned = ends[3] - ends[2] < ends[1] - ends[0]

    def turned(four: Sequence[Values]) -> list[Values]:
        return [jnp.where(is_turned, four[j - 2], four[j]) for j in range(4)]

    a, b, c, d = (stored(lambda j=j: turned(ends)[j], correlation) for j in range(4))
    x, half = (a + b) / 2, (b - a) / 2
    variance = (1 - correlation) * (1 + correlation)
    precision = lax.rsqrt(variance)
    lower, upper = ((end - correlation * x) * precision for end in (c, d))
    anchor, length = scaled_normal_interval(lower, (d - c) * precision, upper)
    # XLA's CPU back end repeats any work but a division for each use, so long sums end in one.
    height = precision / length
    bend = (half * precision) ** 2

    def along_edge(end: Values, score: Values) -> list[Values]:
        first = jnp.exp(-0.5 * (score - anchor) * (score + anchor)) * height
        rate = half * precision**2 * (x - correlation * end)
        return _taylor(first, rate, bend, lambda _: 0.0)

    on_c, on_d = along_edge(c, lower), along_edge(d, upper)
    across = _taylor(
        jnp.ones_like(x), half * x, half**2, lambda k: correlation * half * (on_d[k] - on_c[k])
    )
    # On a wider box, an edge whose first terms are all small could still matter.
    is_sound = (abs(across[-1]) + abs(across[-2]) < jnp.finfo(x.dtype).eps ** 0.7) & (bend < 0.25)
    scale = jnp.where(is_sound, 1, 0) / (2 * half * _mean(across))
    value = -log(scale * height * jnp.sqrt(variance)) - (x * x + anchor * anchor) / 2
    even, odd = sum(across[2::2], across[0]), sum(across[3::2], across[1])
    in_ends = turned([odd - even, odd + even, -2 * half * _mean(on_c), 2 * half * _mean(on_d)])
    slopes = [scale * each for each in (*in_ends, 2 * (sum(on_d[1::2]) - sum(on_c[1::2])))]
    return (scale > 0) & (scale < jnp.inf), [value - 2 * LOG_ROOT_TWO_PI, *slopes]


def _taylor(
    first: Values, rate: Values, bend: Values, source: Callable[[int], Values | float]
) -> list[Values]:
    """The coefficients of f, where f' = -(rate + bend t) f - source."""
    terms = [jnp.zeros_like(first), first]
    for k in range(ORDER):
        terms.append((rate * terms[-1] + bend * terms[-2] + source(k)) * (-1 / (k + 1)))
    return terms[1:]


def _mean(terms: Sequence[Values]) -> Values:
    """Of the series, over t from -1 to 1."""
    return sum((terms[k] * (1 / (k + 1)) for k in range(2, ORDER + 1, 2)), terms[0])


def _patched(
    results: list[Values], is_sound: Mask, exact: OfBoxes, arguments: Sequence[Values]
) -> list[Values]:
    """Vectors of `results`, with `exact(*arguments)` where they are not sound, and only there."""

    def patch_all(results: list[Values]) -> list[Values]:
        counts = jnp.cumsum(~is_sound, dtype=jnp.int32)

        def patch(batch: Values, results: list[Values]) -> list[Values]:
            wanted = jnp.minimum(batch * BATCH + jnp.arange(1, BATCH + 1), counts[-1])
            places = jnp.searchsorted(counts, wanted.astype(counts.dtype))
            found = exact(*(argument[places] for argument in arguments))
            return [old.at[places].set(new) for old, new in zip(results, found, strict=True)]

        return lax.fori_loop(0, (counts[-1] + BATCH - 1) // BATCH, patch, results)

    return lax.cond(is_sound.all(), list, patch_all, results)
