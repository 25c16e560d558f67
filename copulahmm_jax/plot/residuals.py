"""Whether the pseudo-residuals are standard normal, and independent from visit to visit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from copulahmm_jax.analysis.residuals import names_of, residual_steps, residuals
from copulahmm_jax.engine.prepared import Data
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.plot import style
from copulahmm_jax.plot.fitted import Fitted, Source
from copulahmm_jax.plot.variables import Values

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_DOTS = 400
MAX_LAGS = 200
DEFAULT_COLUMNS = 8
_MIN_PAIRS = 10
_SIZE = (2.9, 2.6)


def qq(
    source: Source,
    data: Data | None = None,
    *,
    columns: Sequence[str] | None = None,
    labels: style.Labels = None,
    ax: style.Panels = None,
) -> "Figure":
    """Plot each column's sorted `residuals` against normal quantiles, with a pointwise 95% band.

    Past 400 residuals, those in the crowded middle are thinned.

    Args:
        source: A fit, or a complete model.
        data: By default, the fit's own.
        columns: As for `residuals`, which always has the gates too. By default the first eight.
        labels: What to write in place of a column's name.
        ax: The axes to draw on, one for each column that has residuals.
    """
    from scipy.special import betaincinv, ndtr, ndtri

    by_column = residuals_by_column(Fitted.of(source, data), columns)
    axes = style.grid(ax, len(by_column), _SIZE, per_row=4)
    for panel, (name, values) in zip(axes, by_column.items(), strict=True):
        scores = np.sort(values[~np.isnan(values)])
        n = len(scores)
        ranks = np.arange(n)
        if n > MAX_DOTS:
            even = ndtr(np.linspace(-1, 1, MAX_DOTS) * ndtri(1 - 0.5 / n))
            ranks = np.unique((even * n).astype(int))
        expected = ndtri((ranks + 0.5) / n)
        # The k-th smallest of n uniform draws has a beta distribution.
        band = ndtri(betaincinv(ranks + 1, n - ranks, [[0.025], [0.975]]))
        panel.fill_between(expected, *band, color=style.FAINT, linewidth=0)
        panel.plot(expected[[0, -1]], expected[[0, -1]], color="black", linewidth=0.8)
        panel.scatter(expected, scores[ranks], 7, style.COLOURS[0], linewidths=0, zorder=3)
        panel.locator_params(integer=True)
        style.title(panel, style.wrapped(style.named(name, labels), 28))
        style.dress(panel, "", "", grid=False)
    style.shared_labels(axes, "Normal quantile", "Residual", ax is None)
    return style.figure_of(axes[0])


def autocorrelation(
    source: Source,
    data: Data | None = None,
    *,
    lags: int = 10,
    columns: Sequence[str] | None = None,
    labels: style.Labels = None,
    ax: style.Panels = None,
) -> "Figure":
    """Plot the correlation of a subject's `residuals` that are 1 to `lags` rows apart.

    Under the model, 95% of them lie in the band. A lag with fewer than ten pairs is left out. The
    other arguments are those of `qq`.
    """
    if not isinstance(lags, int | np.integer) or not 1 <= lags <= MAX_LAGS:
        raise ModelError(f"lags must be a whole number from 1 to {MAX_LAGS}, but is {lags!r}.")
    fitted = Fitted.of(source, data)
    by_column = {
        name: _correlations(values, fitted.panel.subject, lags)
        for name, values in residuals_by_column(fitted, columns).items()
    }
    if not any(table.size for table in by_column.values()):
        raise DataError(f"Autocorrelation needs {_MIN_PAIRS} pairs of rows within subjects.")
    axes = style.grid(ax, len(by_column), (_SIZE[0], 2.2), per_row=4)
    for panel, (name, (apart, correlations, pairs)) in zip(axes, by_column.items(), strict=True):
        limits = 1.96 / np.sqrt(pairs)
        panel.bar(apart, 2 * limits, 1, -limits, color=style.FAINT, linewidth=0, snap=False)
        panel.axhline(0, color="black", linewidth=0.8)
        panel.vlines(apart, 0, correlations, color=style.COLOURS[0], linewidth=1.4)
        panel.scatter(apart, correlations, 14, style.COLOURS[0], zorder=3)
        reach = 1.25 * np.abs(np.r_[limits, correlations]).max(initial=0.001)
        panel.set(xlim=(0.5, apart.max(initial=1) + 0.5), ylim=(-reach, reach))
        panel.locator_params("x", integer=True, min_n_ticks=1)
        style.title(panel, style.wrapped(style.named(name, labels), 28))
        style.dress(panel, "", "", grid=False)
    style.shared_labels(axes, "Lag, in visits", "Autocorrelation", ax is None)
    return style.figure_of(axes[0])


def _correlations(
    values: Values, subject: Int[np.ndarray, " rows"], lags: int
) -> Float[np.ndarray, "3 lags"]:
    """Return the lags that have enough pairs, their correlations and their numbers of pairs."""
    rows = []
    for lag in range(1, lags + 1):
        earlier, later = values[:-lag], values[lag:]
        is_pair = (subject[:-lag] == subject[lag:]) & np.isfinite(earlier) & np.isfinite(later)
        if (count := is_pair.sum()) >= _MIN_PAIRS:
            rows.append((lag, np.corrcoef(earlier[is_pair], later[is_pair])[0, 1], count))
    return np.reshape(rows, (-1, 3)).T


def residuals_by_column(fitted: Fitted, columns: Sequence[str] | str | None) -> dict[str, Values]:
    """Return each column's residuals, in the panel's order."""
    if columns is None:
        columns = names_of(residual_steps(fitted.model))[:DEFAULT_COLUMNS]
    names = (columns,) if isinstance(columns, str) else tuple(columns)
    if len(names) > style.MAX_PANELS:
        raise ModelError(f"Choose at most {style.MAX_PANELS} columns, not {len(names)}.")
    if (key := ("residuals", names)) not in fitted.tables:
        table = residuals(fitted.model, fitted.data, columns=names).dropna(axis=1, how="all")
        if table.empty:
            raise DataError(f"No scored row has a value in {list(names)}.")
        fitted.tables[key] = {str(c): table[c].to_numpy()[fitted.panel.order] for c in table}
    return fitted.tables[key]
