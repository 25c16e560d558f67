"""Drawing tables from a model."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.base import AbstractEmission, Blank, Visits
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.model.hmm import HMM, check_complete
from copulahmm_jax.numerics.draws import draw_categories

if TYPE_CHECKING:
    import pandas as pd

Lengths = Int[np.ndarray, " subjects"]


def simulate(model: HMM, design: Any, *, seed: int = 0) -> "pd.DataFrame":
    """A long table with `id`, `time`, the true `state` and the model's columns.

    `design` is one length for each subject, or a `Panel` that supplies ids and times. A subject
    who reaches an endpoint has no later rows. An entry takes one of the subject's rows; under
    `after_visit` it is the flag on the last living row.
    """
    import pandas as pd

    check_complete(model)
    columns = [*model.measured_columns, *(e.column for e in model.endpoints)]
    if clashes := sorted({"id", "time", "state"} & set(columns)):
        raise ModelError(f"simulate() writes its own columns {clashes}. Rename the model's.")
    lengths, ids, times = _read_design(design)
    rng = np.random.default_rng(seed)
    states, following = _walk(model, lengths, rng)
    kept = states >= 0
    states, following = states[kept], following[kept]

    firsts = np.repeat(lengths.cumsum() - lengths, lengths)
    numbers, elapsed = (np.arange(len(kept)) - firsts)[kept], (times - times[firsts])[kept]

    def draw(emission: AbstractEmission, chosen: np.ndarray, first_state: int) -> pd.DataFrame:
        visits = Visits(states[chosen] - first_state, numbers[chosen], elapsed[chosen])
        return pd.DataFrame(emission.draw(rng, visits), np.flatnonzero(chosen))

    is_hidden = states < model.n_states
    parts = [draw(model.emission, is_hidden, 0)]
    flags = {}
    for state, endpoint in enumerate(model.endpoints, model.n_states):
        is_flagged = (following == state) & is_hidden if endpoint.after_visit else states == state
        flags[endpoint.column] = is_flagged.astype(int)
        if endpoint.emission is not None:
            parts.append(draw(endpoint.emission, is_flagged, state))
    keys = pd.DataFrame({"id": np.repeat(ids, lengths)[kept], "time": times[kept], "state": states})
    table = keys.join(pd.concat(parts)).assign(**flags)
    for key in [key for key in table if isinstance(key, Blank)]:
        # A column that only Missingness knows has no law, so a seen cell just holds 1.
        values = table.get(key.column, pd.Series(1.0, table.index).where(is_hidden))
        table[key.column] = values.mask(table.pop(key).eq(True))  # pyright: ignore[reportOptionalMemberAccess]
    return table


def _read_design(design: Any) -> tuple[Lengths, np.ndarray, np.ndarray]:
    if isinstance(design, Panel):
        return design.lengths, design.ids, design.time
    lengths = np.asarray(design)
    is_valid = lengths.ndim == 1 and lengths.size and lengths.dtype.kind in "iuf"
    if not is_valid or not ((lengths >= 1) & (lengths % 1 == 0)).all():
        raise DataError(
            "design must be a Panel, or one positive whole length for each subject, such as "
            "[20] * 250."
        )
    lengths = lengths.astype(int)
    times = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    return lengths, np.arange(len(lengths)), times


def _walk(model: HMM, lengths: Lengths, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each planned row's state, -1 if it never takes place, and the state that follows it."""
    matrix, starts = np.asarray(model.transitions.matrix), lengths.cumsum() - lengths
    has_row = np.array([True] * model.n_states + [not e.after_visit for e in model.endpoints])
    states, following = np.full((2, lengths.sum()), -1)
    subjects = np.arange(len(lengths))
    current = draw_categories(rng, np.asarray(model.initial.probs)[None], 0 * subjects)
    for step in range(lengths.max()):
        rows, upcoming = starts[subjects] + step, draw_categories(rng, matrix, current)
        states[rows], following[rows] = current, upcoming
        goes_on = (current < model.n_states) & has_row[upcoming] & (lengths[subjects] > step + 1)
        subjects, current = subjects[goes_on], upcoming[goes_on]
        if not subjects.size:
            break
    return states, following
