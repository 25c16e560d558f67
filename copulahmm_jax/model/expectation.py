"""One pass of forward-backward over the data, collecting whatever the factors' readers ask for."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Float, Scalar

from copulahmm_jax.emissions.factor import Reader
from copulahmm_jax.inference.blocks import follow_best_path, likelihood, smooth
from copulahmm_jax.model import hosts
from copulahmm_jax.model.blocks import Task, read_emissions, sum_blocks
from copulahmm_jax.model.chain import Chain, lane_reader
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.layout import Block, Group
from copulahmm_jax.model.pieces import with_ends
from copulahmm_jax.model.prepared import Prepared
from copulahmm_jax.numerics.sums import row_totals


class Statistics(NamedTuple):
    """Sums over subjects, so they add over any split of the data.

    `terms` follows `model.terms()`: first-row counts, transition counts, then each factor's own.
    They cover all rows. `given` is the same for the rows that are conditioned on, by themselves,
    whose log-likelihood has been taken off.
    """

    log_likelihood: Scalar
    visits: Float[Array, " states"]
    terms: list[Any]
    given: "Statistics | None" = None


@functools.cache
def _task(make_reader: Callable[..., Reader], hard: bool) -> Task:
    def task(model: HMM, group: Group, *others: HMM):
        each = zip(model.factors(), group.shared, *(o.factors() for o in others), strict=True)
        readers = [make_reader(*arguments) for arguments in each]

        def one(block: Block, _: Array) -> Statistics:
            log_density, summarise = read_emissions(model, readers, block.encoded)
            chain = Chain.of(model, group, block)
            lanes = chain.in_hindsight(chain.lanes(log_density))
            recursion = follow_best_path if hard else smooth
            if hard and block.unfinished is not None:
                # Its likeliest end would count every open step as survived.
                recursion, lanes = smooth, chain.on_best_path(lanes)
            log_likelihood, _, weights, slope = recursion(lanes, block.weight, chain.matrices)
            if group.leaving is not None:
                # The expected moves behind the flags are the gradient of their log probability.
                slope += chain.exit_slope(weights)
            terms = [*chain.summarise(weights, slope), *summarise(weights)]
            return Statistics(log_likelihood, row_totals(weights), terms)

        return one

    return task


def collect(
    make_reader: Callable[..., Reader], model: HMM, data: Prepared, *others: HMM, hard: bool = False
) -> Statistics:
    """`make_reader(factor, shared, *the other models' factors)` picks each one's statistics.

    With `hard`, they and the log-likelihood are those of the Viterbi paths.
    """

    whole, given = _totals(_task(make_reader, hard), model, data, others, hard)
    if given is None:
        return whole
    return whole._replace(log_likelihood=whole.log_likelihood - given.log_likelihood, given=given)


def _likelihood_task(model: HMM, group: Group):
    read = lane_reader(model, group)

    def one(block: Block, _: Array) -> Scalar:
        chain, lanes = read(block)
        return likelihood(lanes, block.weight, chain.matrices)

    return one


def score(model: HMM, data: Prepared) -> Scalar:
    """The log-likelihood alone, from the forward recursion."""
    whole, given = _totals(_likelihood_task, model, data)
    return whole if given is None else whole - given


def _totals(
    task: Task, model: HMM, data: Prepared, others: tuple[HMM, ...] = (), hard: bool = False
) -> tuple[Any, Any]:
    """Over all rows, and over those that are conditioned on, if there are any."""

    def total(is_given: bool) -> Any:
        groups = [group for group in data.groups if group.is_given == is_given]
        own = sum_blocks(task, model, with_ends(model, groups, hard), *others)
        return hosts.total(own, model) if data.placement.spans_hosts else own

    return total(False), total(True) if data.has_given else None
