"""All that a forecast takes from the past: each subject's state and covariates on the last row."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped
from numpy.typing import ArrayLike

from copulahmm_jax.analysis.changing import ChangingChains
from copulahmm_jax.analysis.drawing import draw_tasks
from copulahmm_jax.analysis.first_passage import Chains, Probabilities, batches
from copulahmm_jax.analysis.future import Future, Paths
from copulahmm_jax.analysis.marginals import components, margin_tasks
from copulahmm_jax.analysis.programs import Program, RowType, traced_task
from copulahmm_jax.analysis.renewal import Parts, clock_parts
from copulahmm_jax.analysis.summaries import matrix_at
from copulahmm_jax.data.design import Design
from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.engine.decoding import in_chain_states, unrolling
from copulahmm_jax.engine.prepared import Data, for_prediction, panel_of
from copulahmm_jax.engine.rows import Filter
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.model.advancing import for_looking_ahead
from copulahmm_jax.model.at_covariates import Terms, distinct
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.open_gaps import open_cells
from copulahmm_jax.model.state_masks import StateMasks, allowed_states
from copulahmm_jax.parameters.linear import Linear
from copulahmm_jax.parameters.part import expand
from copulahmm_jax.parameters.regression import AbstractRegression, map_regressions, regressions_of

Pairs = Float[np.ndarray, "subjects states states"]
Subjects = Int[np.ndarray, " subjects"]


def allowed_next(
    model: HMM, masks: StateMasks, rows: Int[np.ndarray, " rows"]
) -> Bool[np.ndarray, "rows states"]:
    """Return the chain's states that these visits may lead to, by their `after_visit` flags."""
    if masks.leaving is None or masks.exits is None:
        return np.ones((len(rows), model.state_map.size), bool)
    return masks.leaving[:, model.state_map.states][masks.exits[rows]]


def conditioned(
    matrices: Pairs, likelihood: Shaped[np.ndarray, "subjects states"]
) -> tuple[Pairs, Probabilities]:
    """Return the matrices given a likelihood of the next state, and its mean from each state."""
    joint = matrices * likelihood[:, None]
    evidence = np.einsum("rij->ri", joint)
    rows, states = np.nonzero(~(evidence > 0))
    joint[rows, states, states] = 1
    joint /= np.where(evidence > 0, evidence, 1)[..., None]
    return joint, evidence


class CompiledModel:
    """A model's chain, emission and margins at any covariates, from one compilation."""

    def __init__(self, model: HMM, by_clock: bool):
        self.is_timed = model.transitions.is_timed
        self._sizes = [model.n_states] + [1] * len(model.endpoints)
        parts = model.transitions, model.emission, clock_parts(model) if by_clock else []
        parameters, tasks = RowType.of(parts, 0), []
        for function, part in zip((_matrix_at, _emission_at, _clock_at), parts, strict=True):
            terms = [np.zeros((1, len(r.design.centres))) for r in regressions_of(part)]
            tasks.append(traced_task(function, parameters, RowType.of(_rows(terms))))
        emission, clock = (task.result.unpack(np.zeros(task.result.size)) for task in tasks[1:])
        # With every parameter at 0, they still name the columns and the levels.
        self.components = [*components(emission, np.ones(model.n_states))]
        tasks += margin_tasks(self.components)
        for part, size in zip(clock, self._sizes, strict=False):
            if part is not None:
                tasks += margin_tasks([*components(part, np.ones(size))], with_quantiles=False)
                tasks += draw_tasks(part, model.clock)
        self.program = Program(parts, tasks)

    def chains(self, terms: Terms) -> Chains:
        """Return the chain at each row of `terms`, or the only one."""
        matrices = self.program.map(_matrix_at, _rows(terms))
        if not (matrices < np.finfo(float).max ** 0.5).all():
            raise ModelError("A rate overflows at these covariates. Check their values and units.")
        return Chains(matrices, self.is_timed)

    def emission(self, terms: Terms) -> AbstractEmission:
        """Return the emission with its states at each row of `terms` in turn."""
        emissions = self.program.map(_emission_at, _rows(terms))
        return jax.tree.map(lambda a: a.reshape(len(a) * a.shape[1], *a.shape[2:]), emissions)

    def clock_parts(self, terms: Terms) -> Parts:
        """Return the parts that draw the clock, at one row of `terms`, each with its states."""
        parts = jax.tree.map(lambda rows: rows[0], self.program.map(_clock_at, _rows(terms)))
        return list(zip(parts, self._sizes, strict=True))


def _rows(terms: Terms) -> Terms:
    """Return `terms`, or without any one empty row."""
    return list(terms) or [np.zeros((1, 0))]


def _matrix_at(parts: PyTree, terms: Sequence[Array]) -> Float[Array, "states states"]:
    return matrix_at(parts[0], terms)


def _emission_at(parts: PyTree, terms: Sequence[Array]) -> AbstractEmission:
    return map_regressions(lambda regression, row: regression.at(row), expand(parts[1]), terms)


def _clock_at(parts: PyTree, terms: Sequence[Array]) -> list[AbstractEmission | None]:
    return map_regressions(lambda regression, row: regression.at(row), expand(parts[2]), terms)


def _with_designs(model: HMM, designs: Sequence[Design]) -> HMM:
    """Return the model with these designs where it has none, and with its parameters untouched.

    Written coefficients keep the user's units: centring them would compile for each new patient.
    """

    def adopt(regression: AbstractRegression, design: Design) -> AbstractRegression:
        if regression.design.is_learned or not isinstance(regression, Linear):
            return regression.with_design(design)
        n_terms = len(design.centres)
        design = dataclasses.replace(design, centres=(0.0,) * n_terms, scales=(1.0,) * n_terms)
        return regression.replace(design=design)

    return map_regressions(adopt, model, designs)


class Landmark:
    """Each subject at the moment from which a forecast counts.

    Attributes:
        states: The model's state for each of the chain's.
        now: Each subject's probabilities of the chain's states.
        future: The covariates from now on.
        chains: The chain under each pattern of the covariates now.
        chain: Each subject's index among `chains`.
        waited: Under a clock, how long each subject's next step has lasted, after `alive_after`.
        log_survival: The log probability of what `alive_after` has conditioned on.
    """

    def __init__(
        self,
        given: HMM,
        data: Data,
        paths: Paths,
        by_clock: bool = False,
        steps: float = np.inf,
    ):
        """`steps` bounds the horizons, which saves work under a semi-Markov chain."""
        if given.transitions.counts_ages:
            given, data = (
                unrolling(given, data, None if by_clock else steps)(given),
                panel_of(data),
            )
        model, data = for_prediction(for_looking_ahead(given, panel_of(data), stacklevel=4), data)
        self.model = model = _with_designs(model, data.designs)
        self.panel = panel = data.source.panel
        self.by_clock, self.states = by_clock, model.state_map
        self.last, masks = panel.lasts, allowed_states(model, panel)
        in_steps = not (by_clock or model.transitions.is_timed)
        is_unfinished = masks.unfinished is not None and masks.unfinished[self.last]
        self.future = Future(model, panel, paths, in_steps, is_unfinished)
        # Levels and knots are applied on the host, and may differ from one patient to the next.
        designs = [
            dataclasses.replace(design, levels=(), states=(), first_values=())
            for design in data.designs
        ]
        draws_clock = by_clock or bool(model.clock and self.future.paces)
        if draws_clock and model.lags:
            raise ModelError(
                "Following a `clock` takes any number of steps, over which lags are not fed back. "
                "Forecast by steps, with no advancing covariate, or use simulate()."
            )
        self.compiled = CompiledModel(_with_designs(given, designs), draws_clock)
        self._filtered = in_chain_states(Filter(), model, data)

        self._allowed = allowed_next(model, masks, self.last)
        self.now: Probabilities = np.empty(self._allowed.shape)
        for subjects in self.batches(np.arange(panel.n_subjects)):
            allowed = self._allowed[subjects]
            self.now[subjects] = np.where(allowed[:, :1], self._at_last_row(subjects), allowed)
        # The likelihood of each next state, from how the last visit ended or from an open gap.
        self._next_likelihood: np.ndarray = self._allowed
        if masks.unfinished is not None:
            self.step_back(np.flatnonzero(masks.unfinished[self.last]))
        self.chains, self.chain = self.chains_from(0)
        self.waited: Float[np.ndarray, " subjects"] | None = None
        self.log_survival = np.zeros(panel.n_subjects)

    def batches(self, subjects: Subjects) -> list[Subjects]:
        """Return the subjects in groups whose matrices take little memory."""
        return batches(subjects, self.states.size**2 // 4 + 1)

    def _at_last_row(self, subjects: Subjects) -> Probabilities:
        """Return the state probabilities on the last row, given also how that visit ended."""
        rows, allowed = self.last[subjects], self._allowed[subjects]
        probs = self._filtered[self.panel.order[rows]]
        told = np.flatnonzero(allowed[:, 0] & ~allowed.all(1))
        if told.size and not self.model.transitions.is_timed:
            joint = probs[told] * np.einsum(
                "rij,rj->ri", self._matrices_on(rows[told]), allowed[told]
            )
            probs[told] = joint / joint.sum(1, keepdims=True)
        return probs

    def chains_from(self, ahead: ArrayLike) -> tuple[Chains, Subjects]:
        """Return the chains that hold from so far ahead, and each subject's index among them."""
        transitions = self.model.transitions
        if transitions.is_timed and self.future.advances(transitions):
            return ChangingChains.along(self.model, self.future.course(ahead))
        terms, chain = distinct(self.future.terms(transitions, ahead), self.panel.n_subjects)
        return self.compiled.chains(terms), chain

    def matrices_at(
        self, subjects: Subjects, ahead: Float[np.ndarray, " times"]
    ) -> Float[np.ndarray, "subjects times states states"]:
        """Return the matrix of a step out of a row that lies so far ahead."""
        rows, times = subjects.repeat(len(ahead)), np.tile(ahead, len(subjects))
        terms, chain = distinct(self.future.terms(self.model.transitions, times, rows), len(rows))
        return self.compiled.chains(terms).matrices[chain.reshape(len(subjects), -1)]

    def _matrices_on(self, rows: Int[np.ndarray, " subjects"]) -> Pairs:
        """Return the matrix of the step out of each row, under that row's own covariates."""
        cells = functools.partial(self.panel.cells, positions=rows)
        designs = [regression.design for regression in regressions_of(self.model.transitions)]
        return self.compiled.chains([d.of_cells(cells, len(rows)) for d in designs]).matrices

    def step_back(self, subjects: Subjects) -> None:
        """Put these subjects in the state of the row before their last, whose step is not over."""
        hidden = self.states.n_hidden
        self._next_likelihood = np.asarray(self._next_likelihood, float)
        for batch in self.batches(subjects):
            rows, before = self.last[batch] - 1, np.zeros_like(self.now[batch])
            before[:, :hidden] = self._filtered[self.panel.order[rows], :hidden]
            joint = before[..., None] * self._matrices_on(rows)
            predicted = joint.sum(1)
            likelihood = self._at_last_row(batch) / np.where(predicted > 0, predicted, np.inf)
            self._next_likelihood[batch] = likelihood
            self.now[batch] = (joint * likelihood[:, None]).sum(2)

    def pairs(self, subjects: Subjects) -> Pairs:
        """Return the joint distribution of each subject's present state and the next."""
        matrices = self.chains.matrices[self.chain[subjects]]
        given = conditioned(matrices, self._next_likelihood[subjects])[0]
        return self.now[subjects, :, None] * given

    def alive_after(self, waited: Float[np.ndarray, " subjects"]) -> None:
        """Move on from each subject's last row by a time in which no endpoint was reached.

        Under a clock everyone must be alive, and the forecast is given that no step has ended. In
        continuous time, of a subject whose follow-up closed before then, nothing is known.
        """
        panel, hidden = self.panel, self.states.n_hidden
        self.future.waited = waited
        if not self.chains.is_timed:
            self.waited, self.now[:, hidden:] = waited, 0
            self.log_survival += np.log(self.now.sum(1))
            self.now /= self.now.sum(1, keepdims=True)
            return
        alive = np.flatnonzero(self.now[:, :hidden].any(1))
        (chains, chain), stayed = (self.chains, self.chain), np.zeros_like(waited)
        if self.future.advances(self.model.transitions):
            chains, chain = self.chains_from(-waited)
            self.chains, self.chain = self.chains_from(0)
        if panel.stays_until is not None:  # An exact row that was cut off rules out earlier moves.
            stayed = np.clip((panel.stays_until - panel.time)[self.last], 0, waited)
            now = np.pad(self.now, ((0, 0), (0, 1)))
            self.now = chains.staying(self.states).advance(now, chain, stayed)[:, :-1]
        moved = chains.advance(
            self.now[alive], chain[alive], (waited - stayed)[alive], stayed[alive]
        )
        moved[~panel.is_closing[self.last[alive]], hidden:] = 0
        is_possible, survival = moved.any(1), moved.sum(1)
        self.log_survival[alive[~is_possible]] = -np.inf
        alive, moved, survival = (array[is_possible] for array in (alive, moved, survival))
        self.log_survival[alive] += np.log(survival)
        self.now[alive] = moved / survival[:, None]

    def open_step(self) -> tuple[str, Float[np.ndarray, " subjects"]]:
        """Return the clock's column that follow-up ends in, and its bound where it does, or NaN."""
        panel, clock = self.panel, self.model.clock
        bounds = {
            column: np.where(is_open, panel.numbers(column), np.nan)[self.last]
            for column, is_open in open_cells(self.model, panel).items()
            if column in clock and is_open.any()
        }
        if len(bounds) > 1:
            raise DataError(
                f"Follow-up ends inside several of the clock's columns, {list(bounds)}, and a "
                "forecast by time can resume only one. Forecast those subjects separately."
            )
        return next(iter(bounds.items()), (clock[0], np.full(len(self.last), np.nan)))
