"""Writing one fitted model as a special case of another, which shows that the two are nested.

Parameters are matched by their attribute paths. One that only the larger model has is tried at
each value that might switch it off. No family is known here: a guess is right if it gives every
subject the likelihood that the smaller model does.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from copulahmm_jax.analysis.entries import rows_read
from copulahmm_jax.chains.stationary import Stationary
from copulahmm_jax.data.held_back import leading_count, whole_of
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.engine.coordinates import Coordinates
from copulahmm_jax.engine.decoding import log_likelihood
from copulahmm_jax.engine.prepared import Prepared, prepare
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.model.class_order import take_classes
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.reorder import can_reorder, take_states
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.linear import Linear
from copulahmm_jax.parameters.parameter import Parameter, against_references
from copulahmm_jax.parameters.part import is_stored, parameters_of, with_parameters
from copulahmm_jax.parameters.regression import is_regression, structure

# Coordinates that stand for the edge of a range: for a limit, and for a probability or rate of 0.
EDGE, ZERO = 30.0, 75.0
MAX_GUESSES, MAX_SUBSETS = 243, 20
# In nats, how far apart two ways to compute one row's likelihood may be.
SAME = 1e-5
# What makes the name of a common parameter that of one class.
_CLASS = re.compile(r"^(initial|transitions|emission)\[\d+\]")
_STATIONARY, _RATES = "initial.probs", "transitions.rates"


class Rule(NamedTuple):
    """A parameter of the larger model: `factor` times the smaller's `source`, or else `factor`."""

    source: str | None
    factor: float = 1.0


@dataclass(frozen=True, eq=False)
class Embedding:
    """The map from the smaller model's parameters to those of `host`, which are on `data`.

    `host` is the larger model, on as many of its states as the smaller one has.
    """

    smaller: HMM
    host: HMM
    data: Prepared
    rules: dict[str, Rule]
    mixings: dict[tuple[str, str], Float[np.ndarray, "host smaller"]]
    """For a parameter and its source, the map between their intercepts and slopes."""

    def __call__(self, model: HMM) -> HMM:
        """Return the host that is the same model as `model`, a value of the smaller one."""
        sources, parameters, smaller = _sources(model, self.host), [], _stored(model)
        for name, stored in _stored(self.host).items():
            (source, factor), own = self.rules[name], _without_effects(stored)
            arrays = np.zeros((len(own), *stored.layout.shape))
            if source is None:
                arrays[0] = factor
            else:
                finite = np.nan_to_num(sources[source], posinf=ZERO, neginf=-ZERO)
                arrays += factor * np.tensordot(self.mixings[name, source], finite, 1)
            slopes = (against_references(array, structure(stored.layout)) for array in arrays[1:])
            parameters += [
                p.with_coordinates(a) for p, a in zip(own, [arrays[0], *slopes], strict=True)
            ]
            if isinstance(stored, Linear) and stored.random is not None:
                parameters += _embedded_effects(stored, smaller.get(str(source)))
        return with_parameters(self.host, parameters)

    @property
    def is_on_boundary(self) -> bool:
        """Whether the smaller model holds at the edge of its range what the host estimates."""
        if self.host.n_effects > self.smaller.n_effects:
            return True
        values, own = jax.device_get(_coefficients(self.smaller)), _stored(self.smaller)
        for name, stored in _stored(self.host).items():
            (source, factor), layout = self.rules[name], stored.layout
            is_held = abs(factor) == EDGE
            if source in own and layout.constraint.dimensionless:
                is_held = ~own[source].layout.is_free & (np.abs(values[source][0]) >= EDGE)
            if (is_held & layout.is_free).any():
                return True
        return False

    def restrictions(self) -> tuple[Float[np.ndarray, "tested free"], Float[np.ndarray, " tested"]]:
        """Return C and c such that C θ = c says that the host's coordinates θ are the smaller's.

        Each row has a coordinate of its own, so that one estimate at infinity spoils no other row.
        """
        from scipy.linalg import null_space, qr

        space, step = Coordinates(self.smaller), 1e-2

        def image(move: np.ndarray) -> np.ndarray:
            return Coordinates(self(space.at(space.centre + move))).centre

        centre, moves = image(0 * space.centre), step * np.eye(len(space.centre))
        tangents = np.reshape([image(m) - image(-m) for m in moves], (len(moves), len(centre)))
        rows = null_space(tangents, 1e-4).T if len(moves) else np.eye(len(centre))
        own = qr(rows, pivoting=True)[-1][: len(rows)]
        rows = np.linalg.solve(rows[:, own], rows)
        rows *= np.abs(rows) > 1e3 * np.finfo(space.dtype).eps / step
        return rows, rows @ centre


def embedding(smaller: Fit, larger: Fit) -> Embedding:
    """Return how `smaller` is a special case of `larger`, or raise if it is none."""
    panel = smaller.own_data().source.panel
    _check_same_data(smaller, larger)
    wanted = np.asarray(log_likelihood(smaller.model, smaller.own_data(), per="subject"), float)
    rounding = 1e3 * np.finfo(Coordinates(smaller.model).dtype).eps * np.abs(wanted)
    tolerance = SAME * panel.lengths * panel.weight + rounding
    for host, data in _hosts(smaller.model, larger):
        for guess in itertools.islice(_guesses(smaller.model, panel, host, data), MAX_GUESSES):
            # A wrong guess may leave some row impossible.
            with contextlib.suppress(DataError, ModelError):
                found = log_likelihood(guess(smaller.model), data, per="subject")
                if (np.abs(np.asarray(found, float) - wanted) <= tolerance).all():
                    return guess
    raise ModelError(
        "The first model is not a special case of the second: no values were found at which the "
        "second has its likelihood. Give the second the same parts, with all the terms and free "
        "entries of the first, and the same covariates' values. To compare models that are not "
        "nested, use select()."
    )


def _check_same_data(smaller: Fit, larger: Fit) -> None:
    """Raise unless the two fits have the same subjects, and the same cells in what both read."""
    first, second = (fit.own_data().source.panel for fit in (smaller, larger))
    if len(counts := {leading_count(first), leading_count(second)}) > 1:
        raise DataError(
            "The two fits score different rows, since they leave out different numbers of leading "
            f"rows for their lags. Fit both models to panel.hold_back({max(counts)})."
        )
    advice = "Fit both models to one Panel, without the rows that either cannot use."
    for field, words in (
        ("ids", "subjects"),
        ("lengths", "rows"),
        ("weight", "weights"),
        ("time", "times"),
        ("state", "known states"),
        ("exact", "exact times"),
        ("given", "given rows"),
    ):
        if not np.array_equal(getattr(first, field), getattr(second, field)):
            raise DataError(f"The two fits are to different data: their {words} differ. {advice}")
    if first.state_sets != second.state_sets:
        raise DataError(f"The two fits are to different data: their known states differ. {advice}")
    read = [{*fit.model.measured_columns, *fit.model.covariates} for fit in (smaller, larger)]
    wholes = (whole_of(p.keeping(np.ones(p.n_rows, bool))) for p in (first, second))
    if first is not second and (shared := sorted(read[0] & read[1])):
        one, other = (p.to_frame(shared).iloc[p.order].astype(object) for p in wholes)
        cells = [table.where(table.notna(), None).to_numpy() for table in (one, other)]
        if (differs := (cells[0] != cells[1]).any(0)).any():
            name = shared[differs.argmax()]
            raise DataError(f"The two fits are to different data: {name!r} differs. {advice}")


def n_classes(model: HMM) -> int:
    """Return the number of latent classes, which is 1 for a plain model."""
    return model.n_classes if isinstance(model, LatentClasses) else 1


def _hosts(smaller: HMM, larger: Fit) -> Iterator[tuple[HMM, Prepared]]:
    """Yield the larger model on each set of as many states as the smaller has, with its data."""
    model, data = larger.model, larger.own_data()
    if isinstance(model, LatentClasses) and n_classes(smaller) < model.n_classes:
        fewer = np.arange(n_classes(smaller))
        model = take_classes(model, fewer) if isinstance(smaller, LatentClasses) else model.template
        data = prepare(model, data.source.panel)
    if model.n_states == smaller.n_states:
        yield model, data
        return
    if not can_reorder(model):
        raise ModelError("Only you know whether your own chain holds one with fewer states.")
    subsets = itertools.combinations(range(model.n_states), smaller.n_states)
    for states in itertools.islice(subsets, MAX_SUBSETS):
        try:
            with np.errstate(all="ignore"):
                host = take_states(model, np.array(states))
            yield host, prepare(host, data.source.panel)
        except (DataError, ModelError):  # These states alone cannot give the data.
            continue


def _guesses(smaller: HMM, panel: Panel, host: HMM, data: Prepared) -> Iterator[Embedding]:
    """Yield the embeddings that might be right. Parameters of one kind are guessed alike."""
    own, wanted = _stored(smaller), _stored(host)
    shapes = {name: array.shape[1:] for name, array in _sources(smaller, host).items()}
    regressed = [name for name, stored in wanted.items() if is_regression(stored)]
    rows = dict(zip(regressed, rows_read(host, data), strict=True))
    choices, kinds, mixings = {}, {}, {}
    for name, stored in wanted.items():
        owner, field = name[: name.rfind("]") + 1], name.rpartition(".")[2]
        sources = [
            other
            for other, shape in shapes.items()
            if shape == stored.layout.shape
            and (
                other in (name, _CLASS.sub(r"\1", name))
                or (other not in wanted and owner and other.startswith(owner))
            )
        ]
        if namesakes := [other for other in sources if other.rpartition(".")[2] == field]:
            choices[name] = [Rule(name if name in namesakes else namesakes[0])]
        else:
            choices[name] = [Rule(source, sign) for source in sources for sign in (1, -1)]
            choices[name] += [Rule(None, value) for value in (0, EDGE, -EDGE)]
        choices[name] = choices[name] if stored.layout.n_free or name in rows else choices[name][:1]
        kinds[name] = field, stored.layout.constraint, len(choices[name])
        for source in sources:
            read = rows.get(name, np.zeros(0, int))
            features = (
                _features(stored, data.source.panel, read),
                _features(own.get(source), panel, read),
            )
            mixing = (
                np.linalg.lstsq(*features)[0]
                if len(read)
                else np.eye(*(f.shape[1] for f in features))
            )
            mixings[name, source] = mixing
    distinct = list(dict.fromkeys(kinds.values()))
    for picks in itertools.product(*(range(count) for *_, count in distinct)):
        rules = {name: choices[name][picks[distinct.index(kinds[name])]] for name in wanted}
        yield Embedding(smaller, host, data, rules, mixings)


def _features(stored: PyTree, panel: Panel, rows: np.ndarray) -> Float[np.ndarray, "rows terms"]:
    """Return what a parameter's intercept and slopes multiply on these rows."""
    ones = np.ones((len(rows), 1))
    if not isinstance(stored, Linear):
        return ones
    terms: AnyArray = stored.design.matrix(panel, rows)[rows]
    return np.hstack([ones, stored.standardised(terms)])


def _without_effects(stored: PyTree) -> list[Parameter]:
    """Return a parameter, or a regression's intercept and slopes."""
    return parameters_of(stored.replace(random=None) if isinstance(stored, Linear) else stored)


def _embedded_effects(host: Linear, source: PyTree) -> list[Parameter]:
    """Return the host's random scales and correlations: the source's, or else all but 0."""
    scale, *within = host.random_parameters.values()
    logs = np.full((*host.layout.shape, 1 + len(within)), -EDGE)
    correlations = [np.zeros(p.layout.shape) for p in within]
    if isinstance(source, Linear) and source.random is not None:
        given, *others = (np.asarray(p.coordinates) for p in source.random_parameters.values())
        given = given.reshape(*host.layout.shape, -1).clip(min=-EDGE)
        for place, column in enumerate(host.random_columns):
            kinds = [own is None for own in source.random_columns]
            if (column is None) in kinds:
                logs[..., place] = given[..., kinds.index(column is None)]
        correlations = others or correlations
    pairs = zip(within, correlations, strict=False)
    logs = logs.reshape(scale.layout.shape)
    return [scale.with_coordinates(logs), *(p.with_coordinates(z) for p, z in pairs)]


def _stored(model: HMM) -> dict[str, PyTree]:
    """Return the model's parameters by attribute path, with each regression as one."""
    nodes = jax.tree.leaves_with_path(model, is_leaf=is_stored)
    return {jax.tree_util.keystr(path)[1:]: node for path, node in nodes if is_stored(node)}


def _sources(model: HMM, host: HMM) -> dict[str, Float[np.ndarray, "terms *shape"]]:
    """Return `_coefficients`, with the rates over the host's phases. Spare ones are not reached."""
    arrays, own, wanted = jax.device_get(_coefficients(model)), model.state_map, host.state_map
    if own != wanted and _RATES in arrays and len(own.entries) == len(wanted.entries):
        phases = np.arange(wanted.size) - wanted.entries[wanted.states]
        lasts = np.bincount(own.states)[wanted.states] - 1
        index = own.entries[wanted.states] + np.minimum(phases, lasts)
        arrays[_RATES] = arrays[_RATES][:, index][:, :, index]
    return arrays


@compiled
def _coefficients(model: HMM) -> dict[str, Float[Array, "terms *shape"]]:
    """Return each parameter's coordinates, followed by any slopes."""
    arrays = {
        name: jnp.stack([p.coordinates for p in _without_effects(stored)])
        for name, stored in _stored(model).items()
    }
    if isinstance(initial := model.stored_initial, Stationary):
        arrays[_STATIONARY] = initial.log_stationary(model.transitions)[None]
    return arrays
