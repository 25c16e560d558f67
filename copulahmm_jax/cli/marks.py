"""Warnings and marks for new values that lie far outside those of a fit's data."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Shaped

import copulahmm_jax as ch
from copulahmm_jax.cli.files import Visits
from copulahmm_jax.cli.terminal import say, warn
from copulahmm_jax.data.covariates import column_of
from copulahmm_jax.data.places import counted
from copulahmm_jax.fitting.ranges import is_far_outside

MARKS = "out_of_range"
Texts = Shaped[np.ndarray, " rows"] | None


def marks(fit: ch.Fit | None, visits: Visits, future: Mapping[str, str]) -> tuple[Texts, Texts]:
    """Warn of such values, and return the columns that hold one on each row and for each subject.

    A subject's include the covariates of --at, in `future`. Where none is marked, a result is None.
    """
    if fit is None:
        return None, None
    if (ranges := fit.ranges) is None:
        say("This model file keeps no ranges, so unusual values are not marked. A new fit would.")
        return None, None
    panel, table = visits.panel, fit.out_of_range(visits.panel)
    names, by_row = [*table], table.to_numpy(bool)
    by_subject = np.logical_or.reduceat(by_row[panel.order], panel.starts)
    for place, name in enumerate(names):
        low, high = ranges[name]
        outside = f"lies far outside the fit's data, which span {low:.12g} to {high:.12g}"
        advice = f"Check its units. The column {MARKS} marks the results that rest on it."
        if count := int(by_row[visits.rows, place].sum()):
            warn(f"On {counted(count, 'row')}, {name!r} {outside}. {advice}")
        if name in future and is_far_outside(column_of(name, [future[name]]).parsed, low, high):
            warn(f"--at {name}={future[name]} {outside}. {advice}")
            by_subject[:, place] = True
    return _joined(names, by_row[visits.rows]), _joined(names, by_subject)


def _joined(names: list[str], is_marked: Bool[np.ndarray, "rows names"]) -> Texts:
    """Return the names that each row marks as one text, which is None if it marks none."""
    if not (rows := np.flatnonzero(is_marked.any(1))).size:
        return None
    patterns, of_row = np.unique(is_marked[rows], axis=0, return_inverse=True)
    texts = np.full(len(is_marked), None, object)
    texts[rows] = np.array(["; ".join(np.array(names)[p]) for p in patterns])[of_row.ravel()]
    return texts
