"""Drawing tables from a model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.base import AbstractEmission, IsMissing, Visits
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.model.advancing import in_time
from copulahmm_jax.model.at_covariates import padded_emission_by_row
from copulahmm_jax.model.closing import Ends
from copulahmm_jax.model.covariates import learn_designs, terms_on
from copulahmm_jax.model.feedback import draw_on_plan
from copulahmm_jax.model.hmm import HMM, check_complete
from copulahmm_jax.model.lags import with_leading_rows
from copulahmm_jax.model.members import draw_members
from copulahmm_jax.model.paths import draw_paths, rows_left
from copulahmm_jax.model.state_masks import check_times
from copulahmm_jax.model.tracing import check_not_traced
from copulahmm_jax.numerics.draws import as_seed

if TYPE_CHECKING:
    import pandas as pd


def simulate(
    model: HMM, design: Panel | ArrayLike | Sequence[int], *, seed: int | PRNGKeyArray = 0
) -> "pd.DataFrame":
    """Return a long table with `id`, `time`, the true `state` and the model's columns.

    `design` is one length for each subject, or a `Panel` that supplies ids, times and covariates.
    A subject who reaches an endpoint has no later rows. An entry takes one of the subject's rows;
    under `after_visit` it is the flag on the last living row. In continuous time that row falls at
    the very time of the entry. If the panel's times are dates, so is `time`.

    A design with closing rows gives a table with closing rows, for those who survive the draw. If
    the model draws `gap`, a subject is followed until its gaps add up to those in the design.

    Each move that comes before an `exact` row of the design gets a row of its own, at its time.

    Under `LatentClasses` the table also has each subject's true `class`.

    Under lags, each row is drawn given the values before it. A lagged measurement starts from the
    design's values on the leading rows or, without those, from first values that the fit stored.
    """
    import pandas as pd

    check_complete(model)
    check_not_traced("simulate", model, seed, instead="sample() can be traced.")
    columns = [*model.measured_columns, *(e.column for e in model.endpoints)]
    if clashes := sorted({"id", "time", "state"} & set(columns)):
        raise ModelError(f"simulate() writes its own columns {clashes}. Rename the model's.")
    if clashes := sorted({"state", *columns} & set(model.covariates)):
        raise ModelError(f"simulate() draws {clashes}, so it cannot also take them as covariates.")
    plan = _read_design(design, model)
    keyed = {"id": plan.id_column, "time": plan.time_column}
    if clashes := [name for name in model.covariates if keyed.get(name, name) != name]:
        raise ModelError(f"simulate() writes its own columns {clashes}. Rename the covariates.")
    if plan.exact_column in {"id", "time", "state", *columns, *model.covariates}:
        raise ModelError(f"simulate() writes the `exact` column {plan.exact_column!r}. Rename it.")
    rng, tables = np.random.default_rng(as_seed(seed)), []
    if not model.has_members:
        return _drawn(model, plan, rng, model.covariates, isinstance(design, Panel))
    members, shown = draw_members(model, plan, rng)
    if clashes := sorted(shown.keys() & {*columns, *model.covariates, plan.exact_column}):
        raise ModelError(f"simulate() writes its own columns {clashes}. Rename the model's.")
    # Each draws the whole design, so that all settle its levels and its follow-up alike.
    for plain, own, is_member in members:
        table = _drawn(plain, own, rng, model.covariates, isinstance(design, Panel))
        subject = (table["id"] != table["id"].shift()).cumsum().to_numpy() - 1
        for place, (name, values) in enumerate(shown.items(), 3):
            table.insert(place, name, values[subject])
        tables.append(table.set_axis(pd.Index(subject)).loc[is_member[subject]])
    return pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)


def _drawn(
    model: HMM, plan: Panel, rng: np.random.Generator, copied: Sequence[str], has_times: bool
) -> "pd.DataFrame":
    """Return the table that a plain model draws on the plan, with the `copied` covariates."""
    import pandas as pd

    if ends := Ends.of(model, plan):
        plan = ends.plan(model)
    fed_back = None
    if model.lags:
        paths, fed_back = draw_on_plan(model, plan, rng)
    else:
        is_left = rows_left(model, plan)
        every = [np.arange(plan.n_rows)] * len(model.factors())
        model = learn_designs(model, plan, [plan.starts, np.flatnonzero(is_left), *every])
        plan, paths = draw_paths(model, plan, rng)
    kept = np.flatnonzero(paths.states >= 0)
    states, endings, times = (by_row[kept] for by_row in paths)
    firsts = plan.starts[plan.subject[kept]]
    paces = in_time(model, plan.time_column)
    # An entry between two planned rows takes its covariates from the earlier one.
    sources = kept - (times < plan.time[kept])

    def draw(emission: AbstractEmission, chosen: np.ndarray, first_state: int) -> pd.DataFrame:
        rows, state = sources[chosen], states[chosen] - first_state
        moments = plan.repeating(rows, times[chosen], None, paces), np.arange(len(rows))
        if terms := terms_on(emission, *(moments if paces else (plan, rows))):
            emission, state = padded_emission_by_row(emission, state, terms), np.arange(len(state))
        visits = Visits(state, (kept - firsts)[chosen], (times - plan.time[firsts])[chosen])
        return pd.DataFrame(emission.draw(rng, visits), np.flatnonzero(chosen))

    is_hidden = states < model.n_states
    parts = [draw(model.emission, is_hidden, 0) if fed_back is None else pd.DataFrame(fed_back)]
    flags = {}
    for state, endpoint in enumerate(model.endpoints, model.n_states):
        is_flagged = (endings if endpoint.after_visit else states) == state
        flags[endpoint.column] = is_flagged.astype(int)
        if endpoint.emission is not None and fed_back is None:
            parts.append(draw(endpoint.emission, is_flagged, state))
    if not (has_times or model.transitions.is_timed):
        times = times.astype(int)
    ids = plan.ids[plan.subject[kept]]
    keys = pd.DataFrame({"id": ids, "time": plan.write_times(times), "state": states})
    if covariates := [column for column in copied if column not in keys]:
        keys = keys.join(plan.to_frame(covariates).iloc[plan.order[sources]].reset_index(drop=True))
    for name in [name for name in covariates if name in paces]:
        values = plan.cells(name, sources)
        grown = values.numbers() + paces[name] * (times - plan.time[sources])
        if values.values.dtype.kind in "iuf" and not np.array_equal(grown, keys[name]):
            keys[name] = grown
    if plan.exact is not None and plan.exact_column is not None:
        keys[plan.exact_column] = plan.exact[kept].astype(int)
    table = keys.join(pd.concat(parts)).assign(**flags)
    gaps = table[ends.column].to_numpy(float) if ends and ends.column else None
    for key in [key for key in table if isinstance(key, IsMissing)]:
        # A column that only Missingness knows has no distribution, so a seen cell just holds 1.
        values = table.get(key.column, pd.Series(1.0, table.index).where(is_hidden))
        table[key.column] = values.mask(table.pop(key).eq(True))  # pyright: ignore[reportOptionalMemberAccess]
    return ends.close(model, plan, paths, table, gaps) if ends else table


def _read_design(design: Panel | ArrayLike | Sequence[int], model: HMM) -> Panel:
    """Return the panel of planned rows, or raise if `design` gives none."""
    if isinstance(design, Panel):
        check_times(model, design)
        return with_leading_rows(model, design)
    lengths = np.asarray(design)
    is_valid = lengths.ndim == 1 and lengths.size and lengths.dtype.kind in "iuf"
    if not is_valid or not ((lengths >= 1) & (lengths % 1 == 0)).all():
        raise DataError(
            "design must be a Panel, or one positive whole length for each subject, such as "
            "[20] * 250."
        )
    if model.covariates:
        raise DataError(f"design must be a Panel with the covariates {list(model.covariates)}.")
    lengths = lengths.astype(int)
    return Panel.from_arrays(np.zeros(lengths.sum()), lengths)
