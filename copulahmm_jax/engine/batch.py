"""Sequences as plain arrays, which JAX can trace, stack and differentiate."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.tree_util import GetAttrKey
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from copulahmm_jax.data.closing import CENSORED, DIED, GAP, STAY
from copulahmm_jax.data.covariates import LevelCodes
from copulahmm_jax.data.known_states import named_states, state_cells
from copulahmm_jax.data.panel import TIME, Panel
from copulahmm_jax.data.places import show
from copulahmm_jax.data.spelling import folded
from copulahmm_jax.emissions.arrays import column_codings, from_columns, to_columns
from copulahmm_jax.engine.blocks import signature
from copulahmm_jax.engine.panel_encoding import checked
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.model.covariates import covariate_codes
from copulahmm_jax.model.hmm import HMM, check_model
from copulahmm_jax.model.lags import with_leading_rows
from copulahmm_jax.model.open_gaps import follows_at_once, right_flags
from copulahmm_jax.model.tracing import check_not_traced
from copulahmm_jax.numerics.compiling import is_traced
from copulahmm_jax.parameters.constraints import AnyArray, namespace
from copulahmm_jax.parameters.regression import regressions_of

Cells = Float[Array, "sequences steps"]
# Names that no column of the user's has.
_SEQUENCE, _TIME, _WEIGHT, _STATE, _GIVEN = "(sequence)", "(time)", "(weight)", "(state)", "(given)"
_EXACT = "(exact)"


class FollowUp(NamedTuple):
    """What a whole table says of how its follow-up ended, and a few of its sequences may not."""

    # By endpoint, whether it has rows of its own that only say how the visit before ended.
    follows_at_once: dict[str, Bool[Array, " sequences"]]
    outlived: Bool[Array, "sequences steps"] | None = None


@jax.tree_util.register_pytree_with_keys_class
class Batch:
    """Sequences padded to one length, as a pytree of arrays that can be built under a trace.

    Every pure function takes it where it takes a `Panel`, and gives its results by row as
    `[sequences, steps, ...]`. Derivatives flow into the columns, the times and the weights.
    `batch[index]` takes some of the sequences.

    Args:
        columns: For each name that the model reads (measurements, gates, flags and covariates), an
            array `[sequences, steps]` in which NaN is missing. A level that is text is written as
            its position among the levels: 0, 1, ...
        lengths: Each sequence's number of rows, which may be 0. Later cells are ignored.
        time: The time of each row. By default rows are numbered.
        weights: A weight for each sequence.
        state: Known states, with -1 or NaN where the state is unknown. For sets of states, an array
            `[sequences, steps, states]` that is True on each row's set, and nowhere if it has none.
        given: True on each sequence's leading rows that are conditioned on and not scored.
        censored: True on closing rows. By default it is the column `censored`, if there is also
            a column `died`, as in a `Panel`. False declines that.
        exact: True on the rows until whose time the previous row's state lasted, or True for all.
    """

    _ROLES = ("time", "weights", "state", "given", "censored", "exact")
    _FIELDS = ("columns", "lengths", *_ROLES, "follow_up")
    columns: dict[str, Cells]
    lengths: Int[Array, " sequences"]
    time: Cells | None
    weights: Float[Array, " sequences"] | None
    state: Int[Array, "sequences steps"] | Bool[Array, "sequences steps states"] | None
    given: Bool[Array, "sequences steps"] | None
    censored: Bool[Array, "sequences steps"] | None
    exact: Bool[Array, "sequences steps"] | None
    follow_up: FollowUp | None
    time_column: str | None
    """The column, if any, that holds the same values as `time`. In a formula it advances."""

    def __init__(
        self,
        columns: Mapping[str, ArrayLike],
        *,
        lengths: ArrayLike | None = None,
        time: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        state: ArrayLike | None = None,
        given: ArrayLike | None = None,
        censored: ArrayLike | None = None,
        exact: ArrayLike | None = None,
    ):
        if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
            raise DataError('Batch takes arrays by column name, as in Batch({"y": y}).')
        declines, censored = censored is False, None if censored is False else censored
        arrays = {f"Column {name!r}": values for name, values in columns.items()}
        arrays |= {"time": time, "state": state, "given": given, "censored": censored}
        arrays["exact"] = None if isinstance(exact, bool) else exact
        arrays = {
            name: _numbers(name, cells) for name, cells in arrays.items() if cells is not None
        }
        sets = None
        if "state" in arrays and arrays["state"].ndim == 3 and arrays["state"].size:
            sets = _as_sets(arrays["state"])
            arrays["state"] = sets[..., 0]
        shape = _common_shape(arrays)
        if exact is True:
            arrays["exact"] = cast(Array, np.ones(shape))
        if "exact" in arrays and time is None:
            raise DataError("`exact` says that moves are at the rows' times. Give `time` too.")
        for name, values in {"lengths": lengths, "weights": weights}.items():
            if values is not None:
                arrays[name] = _numbers(name, values)
                _check_by_sequence(name, arrays[name], shape)

        def converted(name: str, convert: Callable[[Array], Array]) -> Array | None:
            return _on_device(convert(arrays[name])) if name in arrays else None

        def known(states: Array) -> Array:
            xp = namespace(states)
            return xp.where(xp.isnan(states), -1, states).astype(np.int32)

        self.columns = {name: _on_device(arrays[f"Column {name!r}"]) for name in columns}
        lengths = arrays.get("lengths", np.full(shape[0], shape[1]))
        self.lengths = _on_device(lengths.astype(np.int32))
        self.time, self.weights = (converted(name, lambda a: a) for name in ("time", "weights"))
        self.state = converted("state", known) if sets is None else _on_device(sets)
        self.given, self.censored, self.exact = (
            converted(name, lambda a: a > 0) for name in ("given", "censored", "exact")
        )
        self.follow_up = None
        is_time = (name for name, cells in columns.items() if _are_same(cells, time))
        self.time_column = next(is_time, None)
        if declines and {DIED, CENSORED} <= columns.keys():
            self.censored, self.follow_up = _on_device(np.zeros(shape, bool)), FollowUp({})

    @classmethod
    def from_panel(cls, model: HMM, panel: Panel, steps: int | None = None) -> "Batch":
        """Return the columns of a panel that the model reads, checked, coded and padded.

        The sequences follow `panel.ids`, and each one's rows are in order of time.

        Args:
            model: It must know its levels and knots, as a fitted or initialised one does.
            panel: The table.
            steps: The length to pad to; by default that of the longest sequence.
        """
        check_model(model)
        if not isinstance(panel, Panel):
            raise DataError(f"Batch.from_panel takes a Panel, but got a {type(panel).__name__}.")
        learned, scored, *_ = checked(model, panel)
        panel = with_leading_rows(model, scored)
        longest = int(panel.lengths.max())
        if steps is not None and not (isinstance(steps, int | np.integer) and steps >= longest):
            raise DataError(
                f"steps must be a whole number of at least {longest}, the rows of subject "
                f"{show(panel.ids[panel.lengths.argmax()])}, but is {steps!r}."
            )
        written, codes = covariate_codes(model), covariate_codes(learned)
        if signature(learned) != signature(model) or codes.keys() - written.keys():
            raise ModelError(
                "The model leaves the levels of a Categorical or of a covariate to the data. Write "
                "`model = initialize(model, panel, key)` first."
            )
        # Coefficients name every level but the reference, which the table supplies.
        codes = {c: {level: written[c].get(level, 0.0) for level in codes[c]} for c in codes}
        columns, shape = coded_columns(learned, panel, codes), (panel.n_subjects, steps or longest)
        for name in filter(panel.has_column, (STAY, GAP) if panel.closing else ()):
            # These say how long after a visit an entry came, which `to_panel` must know.
            with contextlib.suppress(DataError):
                columns.setdefault(name, panel.numbers(name))
        return jax.device_put(padded(model, panel, columns, shape))

    def to_panel(self, model: HMM) -> Panel:
        """Return the rows as a table whose ids are the sequences' positions, as `fit` takes it.

        Sequences of length 0 or weight 0 are left out. The model says which levels the codes mean.
        """
        check_not_traced("Batch.to_panel", self)
        batch, (_, steps) = jax.device_get(self), self.shape
        is_row = np.arange(steps) < batch.lengths[:, None]
        is_row &= True if batch.weights is None else (batch.weights != 0)[:, None]
        sequence = np.nonzero(is_row)[0]
        if (
            batch.time is not None
            and (back := np.argwhere(is_row[:, 1:] & (np.diff(batch.time) < 0))).size
        ):
            raise DataError(
                f"In sequence {back[0, 0]}, step {back[0, 1] + 1} has an earlier time than the "
                "step before. Put each sequence in order of time."
            )
        table = {name: values[is_row] for name, values in batch.columns.items()}
        table = with_levels_spelled_out(model, table) | {_SEQUENCE: sequence}
        roles: dict[str, str] = {"id": _SEQUENCE}

        def add(role: str, name: str, values: np.ndarray) -> None:
            roles[role], table[name] = name, values

        if batch.time is not None:
            times = batch.time[is_row]
            is_named = np.array_equal(table.get(self.time_column or _TIME, ()), times)
            add("time", str(self.time_column) if is_named else _TIME, times)
        if batch.weights is not None:
            add("weight", _WEIGHT, batch.weights[sequence])
        if batch.state is not None and batch.state.dtype == bool:
            add("state", _STATE, state_cells(batch.state[is_row]))
        elif batch.state is not None:
            add("state", _STATE, np.where(batch.state < 0, np.nan, batch.state)[is_row])
        if batch.given is not None:
            add("given", _GIVEN, batch.given[is_row])
        if batch.exact is not None:
            add("exact", _EXACT, batch.exact[is_row])
        declines = batch.follow_up is not None and not batch.follow_up.follows_at_once
        if batch.censored is not None and (batch.censored.any() or not declines):
            closing = batch.censored[is_row]
            same = (
                c for c in right_flags(model).values() if np.array_equal(table.get(c, ()), closing)
            )
            add("censored", next(same, CENSORED), closing.astype(int))
            declines = False
        return Panel.from_frame(table, **({"censored": False} if declines else {}) | roles)  # pyright: ignore[reportArgumentType]

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of sequences and of steps."""
        cells = jax.tree.leaves((self.columns, self.time, self.given, self.censored, self.state))[0]
        shape = np.shape(cells)[: -1 if cells is self.state and cells.dtype == bool else None]
        if len(shape) != 2:
            raise DataError(
                f"This is a stack of batches, of shape {shape}. Map over it with jax.vmap, or take "
                "one out with stack[0]."
            )
        return shape[0], shape[1]

    def with_columns(self, columns: Mapping[str, ArrayLike]) -> "Batch":
        """Return the batch with these columns added, or in place of its own."""
        added = Batch(columns)
        if added.shape != self.shape:
            raise DataError(f"The columns have shape {added.shape}, but the batch {self.shape}.")
        return self.replace(columns=self.columns | added.columns)

    def replace(self, **fields: PyTree) -> "Batch":
        """Return a copy with other fields, unchecked."""
        leaves = [fields.get(name, getattr(self, name)) for name in self._FIELDS]
        return Batch.tree_unflatten(self.time_column, leaves)

    def __getitem__(self, index: int | slice | ArrayLike) -> "Batch":
        if not isinstance(index, slice | Tracer):
            np.empty(len(self), bool)[np.asarray(index)]  # JAX would clip an index out of range.
        index = np.array(index) if isinstance(index, list) else index
        taken = jax.tree.map(lambda leaf: leaf[index], self)
        # One sequence is still a batch.
        return jax.tree.map(lambda leaf: leaf[None], taken) if taken.lengths.ndim == 0 else taken

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator["Batch"]:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        roles = [name for name in self._ROLES if getattr(self, name) is not None]
        shape = np.shape(next(iter(jax.tree.leaves((self.columns, self.time, self.state))), None))
        return f"Batch(shape={shape}, columns={[*self.columns]}, roles={roles})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], str | None]:
        return [(GetAttrKey(name), getattr(self, name)) for name in self._FIELDS], self.time_column

    @classmethod
    def tree_unflatten(cls, time_column: str | None, fields: Iterable[PyTree]) -> "Batch":
        batch = object.__new__(cls)
        vars(batch).update(zip(cls._FIELDS, fields, strict=True), time_column=time_column)
        return batch


def padded(model: HMM, panel: Panel, coded: dict[str, np.ndarray], shape: tuple[int, int]) -> Batch:
    """Return a checked panel and its `coded_columns` as a batch of this shape, in NumPy arrays."""
    n_sequences, steps = shape
    places = panel.subject, np.arange(panel.n_rows) - panel.starts[panel.subject]

    def by_step(values: np.ndarray | None, padding: float) -> np.ndarray | None:
        if values is None:
            return None
        cells = np.full((n_sequences, steps, *values.shape[1:]), padding, values.dtype)
        cells[places] = values
        return cells

    columns = {name: by_step(v.astype(float), np.nan) for name, v in coded.items()}
    time = panel.time.astype(float)
    # Without cuts only differences matter, and float32 would round a date's away.
    if not (jax.enable_x64.value or model.template.transitions.cuts):
        time = time - time[panel.starts][panel.subject]
    spare = (0, n_sequences - panel.n_subjects)
    censored, follow_up = by_step(panel.censored, False), None
    if panel.closing is not None or {DIED, CENSORED} <= columns.keys():
        endpoints = model.endpoints if panel.closing else ()
        at_once = {
            e.column: np.full(n_sequences, follows_at_once(model, e, panel)) for e in endpoints
        }
        censored = by_step(panel.is_closing, False)
        follow_up = FollowUp(cast(dict, at_once), cast(Array, by_step(panel.outlived, False)))
    state = None if panel.state is None else by_step(panel.state.astype(np.int32), -1)
    if panel.state is not None and panel.state_sets:
        state = by_step(named_states(panel.state, panel.state_sets, len(model.state_names)), False)
    fields = (
        columns,
        np.pad(panel.lengths, spare).astype(np.int32),
        by_step(None if panel.time_column is None else time, np.nan),
        None if panel.weight_column is None else np.pad(panel.weight, spare),
        state,
        by_step(panel.given, False),
        censored,
        by_step(panel.exact, False),
        follow_up,
    )
    is_time = (name for name in columns if folded(name) == folded(panel.time_column or TIME))
    return Batch.tree_unflatten(next(is_time, None), fields)


def coded_columns(
    model: HMM, panel: Panel, codes: LevelCodes
) -> dict[str, Float[np.ndarray, " rows"]]:
    """Return every column that the model reads, as floats in the panel's sorted order."""
    columns = {}
    for regression in regressions_of(model):
        columns |= regression.design.coded_columns(panel, codes=codes)
    columns.pop(TIME, None)
    for emission in model.emissions():
        codings = column_codings(emission)
        for name, values in to_columns(emission, panel).items():
            # Values show where they are missing as well as a mere mark of presence does.
            if codings[name] != "presence" or name not in columns:
                columns[name] = values
    return columns | {endpoint.column: panel.flags(endpoint.column) for endpoint in model.endpoints}


def with_levels_spelled_out(model: HMM, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the inverse of `coded_columns`. A value that is no level's code stays as it is."""
    table = dict(columns)
    for name, codes in covariate_codes(model).items():
        levels = {
            code: level or "(reference)" for level, code in codes.items() if isinstance(level, str)
        }
        if levels and name in table:
            table[name] = np.array([levels.get(code, code) for code in columns[name]], object)
    for emission in model.emissions():
        table |= from_columns(emission, columns)
    return table


def _numbers(name: str, values: object) -> Array:
    """Return floats: JAX's if some value is, and else NumPy's, with which nothing is compiled."""
    is_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values))
    try:
        return jnp.asarray(values, float) if is_jax else cast(Array, np.asarray(values, float))
    except (TypeError, ValueError):
        if name == "state":
            raise DataError(
                "state of a Batch must be a rectangular array of numbers. For sets such as 1|2, "
                "give True and False as [sequences, steps, states], or use Batch.from_panel."
            ) from None
        raise DataError(
            f"{name} of a Batch must be a rectangular array of numbers. Pad the sequences and give "
            "their `lengths`, and write each level as its position, or use Batch.from_panel."
        ) from None


def _are_same(cells: ArrayLike, time: ArrayLike | None) -> bool:
    if time is None or cells is time or is_traced(cells, time):
        return cells is time
    return np.array_equal(np.asarray(cells, float), np.asarray(time, float), equal_nan=True)


def _as_sets(values: Float[Array, "sequences steps states"]) -> Bool[Array, "..."]:
    if not isinstance(values, Tracer) and not np.isin(np.asarray(values), (0, 1)).all():
        raise DataError(
            "With three axes, `state` says which states each row may be in, so it must hold True "
            "and False."
        )
    return values > 0


def _on_device(array: AnyArray) -> Array:
    with jax.ensure_compile_time_eval():
        return jax.device_put(array) if isinstance(array, np.ndarray) else array


def _common_shape(arrays: dict[str, Array]) -> tuple[int, ...]:
    if not arrays:
        raise DataError("A Batch needs a column, or `time`, to give it a shape.")
    first, shape = next((name, array.shape) for name, array in arrays.items())
    for name, array in arrays.items():
        if array.ndim != 2 or not array.size:
            raise DataError(
                f"{name} has shape {array.shape}, but a Batch takes arrays [sequences, steps]. For "
                "one sequence, write values[None]."
            )
        if array.shape != shape:
            raise DataError(f"{name} has shape {array.shape}, but {first.lower()} has {shape}.")
    return shape


def _check_by_sequence(name: str, values: Array, shape: tuple[int, ...]) -> None:
    if values.shape != shape[:1]:
        raise DataError(f"{name} has shape {values.shape}, but there are {shape[0]} sequences.")
    if isinstance(values, Tracer):
        return
    numbers = np.asarray(values)
    is_valid, rule = np.isfinite(numbers) & (numbers >= 0), "finite and not negative"
    if name == "lengths":
        is_valid, rule = (
            np.isin(numbers, range(shape[1] + 1)),
            f"whole numbers from 0 to {shape[1]}",
        )
    if not is_valid.all():
        first = is_valid.argmin()
        raise DataError(
            f"{name} must be {rule}, but that of sequence {first} is {numbers[first]:g}."
        )
