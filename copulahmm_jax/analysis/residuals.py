"""One-step pseudo-residuals, and Rosenblatt's transform across columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from copulahmm_jax.data.held_back import whole_of
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.rosenblatt import Step, factor_cdfs, rosenblatt_steps
from copulahmm_jax.engine.blocks import Block, Group, combine
from copulahmm_jax.engine.chain import Chain
from copulahmm_jax.engine.decoding import decode, posteriors
from copulahmm_jax.engine.executor import Task
from copulahmm_jax.engine.members import AbstractMembers, Member, log_add
from copulahmm_jax.engine.prepared import Data, Prepared, for_prediction
from copulahmm_jax.engine.rows import Filter
from copulahmm_jax.errors import ModelError
from copulahmm_jax.inference.smoothing import weighted
from copulahmm_jax.model.hmm import HMM, check_complete, on_template
from copulahmm_jax.model.state_masks import allowed_states
from copulahmm_jax.numerics.draws import draw_categories

if TYPE_CHECKING:
    import pandas as pd

ByColumn = Float[np.ndarray, "rows columns"]
# The log probabilities of a value below, within and above each cell.
Ranges = Float[np.ndarray, "3 rows columns"]
# The logs of those three jointly with the columns to the left, and of those columns alone.
Mixed = Float[Array, "kinds columns 4 rows"]


def residuals(
    model: HMM, data: Data, *, columns: Sequence[str] | str | None = None, seed: int = 0
) -> "pd.DataFrame":
    r"""Return each cell's normal score $\Phi^{-1}(u)$, in the user's row order and with its index.

    u is the cell's CDF given the subject's earlier rows and the columns to its left, so under the
    true model all residuals are independent and standard normal. Gates come first. A cell that is
    missing, not scored, `given` or on a leading row has NaN. `Missingness`, and an emission of your
    own without a `conditional_cdf`, are conditioned on and have no residuals.

    Args:
        model: A complete model.
        data: A `Panel`, or the result of `prepare`.
        columns: The columns to take after the gates, in this order; by default all. The row's
            other columns are integrated out, so one name gives its plain pseudo-residuals.
        seed: A discrete, rounded, censored or zero cell has a range of u, in which one is drawn.
    """
    import pandas as pd
    from scipy.special import ndtri_exp

    check_complete(model)
    steps = residual_steps(model, columns)
    model, data = for_prediction(model, data)
    rng = np.random.default_rng(seed)
    tails = log_ranks(cell_ranges(model, data, steps, rng), rng)
    scores = np.full((whole_of(data.source.panel).n_rows, tails[0].shape[1]), np.nan)
    scores[data.source.panel.order] = ndtri_exp(np.minimum(*tails)) * np.sign(tails[1] - tails[0])
    return pd.DataFrame(scores, data.source.panel.index, pd.Index(names_of(steps)))


@on_template
def residual_steps(model: HMM, columns: Sequence[str] | str | None = None) -> tuple[Step, ...]:
    """Return the steps of the Rosenblatt transform of `columns`, or raise if one has no CDF."""
    known = names_of(rosenblatt_steps(model.emissions(), model.measured_columns))
    if not model.factors():
        raise ModelError("This model has no measurements, and so no residuals. See prevalence().")
    if not known:
        raise ModelError(
            "Residuals need a CDF, which this model does not have. Use a Joint of margins or a "
            "MultivariateNormal, or give your own emission a method conditional_cdf(y, seen, j)."
        )
    wanted = known if columns is None else [columns] if isinstance(columns, str) else [*columns]
    if not wanted or not set(wanted) <= set(known):
        raise ModelError(f"The columns that have residuals are {known}, not {wanted}.")
    return rosenblatt_steps(model.emissions(), wanted)


def names_of(steps: Sequence[Step]) -> list[str]:
    """Return the steps that are columns, and so have residuals."""
    return [step for step in steps if isinstance(step, str)]


def cell_ranges(
    model: HMM, data: Prepared, steps: tuple[Step, ...], rng: np.random.Generator
) -> Ranges:
    """Return each cell's `Ranges` in sorted order, so that no draw depends on the table's order."""
    panel = data.source.panel
    _check_exact_states(model, panel)
    # A finished step is taken given its kind, a visit or an entry, so an open one draws its kind.
    by_kind = data.objective.has_unfinished_rows and len(model.template.emissions()) > 1
    ranges = np.asarray(decode(Rosenblatt(steps, by_kind), model, data)[0], float)[panel.order]
    rows, kinds = np.arange(panel.n_rows), 0
    if by_kind:
        states = draw_categories(rng, np.asarray(posteriors(model, data), float), panel.order)
        kinds = np.maximum(states - model.n_states + 1, 0)
    ranges = ranges[rows, kinds]
    is_skipped = np.stack([panel.is_blank(name) for name in names_of(steps)], 1)
    if panel.given is not None:
        is_skipped |= panel.given[:, None]
    # The three sum to 1, but each is 1 where the row's branch does not score the cell.
    total = np.exp(ranges).sum(2)
    return np.moveaxis(ranges, 2, 0) - np.log(np.where(is_skipped | (total > 2), np.nan, total))


def _check_exact_states(model: HMM, panel: Panel) -> None:
    """Raise if a row at an exact time has a hidden state, of which there is then no prediction."""
    if panel.exact is None:
        return
    masks = allowed_states(model, panel)
    assert masks.steps.exact is not None
    n_open = model.n_states if masks.allowed is None else masks.allowed.sum(1)
    if (rows := np.flatnonzero(np.roll(masks.steps.exact.may_move, 1) & (n_open > 1))).size:
        problem = (
            "the state at this `exact` time is not known, and the model does not say whether such "
            "a row is a move or a visit, so its values have no residuals. Give a `state` column."
        )
        raise panel.error(rows, panel.exact_column, problem)


def log_ranks(ranges: Ranges, rng: np.random.Generator) -> tuple[ByColumn, ByColumn]:
    """Return log u and log(1 - u), each accurate in its own tail, for a random u in each range."""
    below, within, above = ranges
    share = rng.uniform(np.finfo(float).tiny, 1, within.shape)
    with np.errstate(invalid="ignore"):
        return (
            np.logaddexp(below, within + np.log(share)),
            np.logaddexp(above, within + np.log1p(-share)),
        )


@dataclass(frozen=True)
class Rosenblatt(Task):
    """Finds each row's `Ranges`. `by_kind` mixes the hidden states apart from each endpoint."""

    steps: tuple[Step, ...]
    by_kind: bool

    def on_block(
        self, model: HMM, group: Group, tables: PyTree, block: Block, argument: None
    ) -> tuple[Array, Array]:
        (mixed, _), evidence = self._mixed(model, group, tables, block)
        return _as_ranges(mixed, block), weighted(evidence, block.weight)

    def pooled(self, members: AbstractMembers, argument: None) -> tuple[Array, Array]:
        def joint(member: Member) -> tuple[Array, Array]:
            arguments = member.model, members.group, member.tables, member.block
            (mixed, log_condition), evidence = self._mixed(*arguments)
            return _times(mixed, log_condition), evidence

        mixed, log_terms = members.filtered(
            joint,
            lambda total, own, log_prior: log_add(total, _times(own, log_prior)),
            lambda zeros: zeros - jnp.inf,
        )
        return _as_ranges(mixed, members.block), log_terms

    def _mixed(
        self, model: HMM, group: Group, tables: PyTree, block: Block
    ) -> tuple[tuple[Mixed, Array], Array]:
        """Return `Mixed` and the log probability of its condition, and the rows' log evidence."""
        task = Filter(predicts=True, of_chain=True)
        (predicted, log_condition), evidence = task.run(model, group, tables, block)
        factors = enumerate(zip(model.factors(), group.shared, block.encoded.cells, strict=True))
        shares = [factor_cdfs(f, n, shared, cells, self.steps) for n, (f, shared, cells) in factors]
        by_state = jax.vmap(jax.vmap(lambda logs: combine(model, block.encoded, logs)[0]))(shares)
        log_weights = _log_weights(model, group, block, predicted)[None, None]
        terms = jnp.where(log_weights > -jnp.inf, by_state + log_weights, -jnp.inf)
        kinds = jnp.split(
            terms, np.arange(model.n_states, terms.shape[2]) if self.by_kind else 1, 2
        )
        mixed = jnp.stack([jax.nn.logsumexp(kind, 2) for kind in kinds])
        return (mixed, log_condition), evidence


def _times(mixed: Mixed, log_factor: Float[Array, "steps lanes"]) -> Mixed:
    """Return the log of the product, which is -inf wherever the factor is 0."""
    log_factor = log_factor.reshape(1, 1, 1, -1)
    return jnp.where(log_factor > -jnp.inf, mixed + log_factor, -jnp.inf)


def _as_ranges(mixed: Mixed, block: Block) -> Float[Array, "steps kinds columns 3 lanes"]:
    ranges = mixed[:, :, :3] - mixed[:, :, 3:]
    return jnp.moveaxis(ranges.reshape(*ranges.shape[:3], *block.weight.shape), 3, 0)


def _log_weights(
    model: HMM, group: Group, block: Block, predicted: Float[Array, "steps chain_states lanes"]
) -> Float[Array, "states rows"]:
    """Return the states' log probabilities, given the earlier rows and the kind of this one."""
    log_weights = jnp.log(predicted)
    if block.exits is not None and model.transitions.is_timed:
        # A visit that ends in an entry is at the entry's time, which favours states of high risk.
        is_last = jnp.roll(block.first, -1, 0)[:, None]
        log_weights += jnp.where(is_last, Chain.of(model, group, block).exit_terms(), 0)
    log_weights = log_weights.swapaxes(0, 1).reshape(predicted.shape[1], -1)
    if not (states := model.state_map).is_identity:
        log_weights = jnp.log(states.summed(jnp.exp(log_weights).T).T)
    return log_weights if block.allowed is None else jnp.where(block.allowed, log_weights, -jnp.inf)
