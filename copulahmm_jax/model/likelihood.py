"""The log-likelihood, whose gradient costs one E-step."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.emissions.factor import AbstractFactor, Reader
from copulahmm_jax.model import rows
from copulahmm_jax.model.decoding import decode
from copulahmm_jax.model.expectation import Statistics, collect, score
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.prepared import Data, Prepared, prepare
from copulahmm_jax.numerics.compiling import compiled, is_tracing


def log_likelihood(
    model: HMM, data: Data, per: Literal["subject", "row"] | None = None
) -> Float[Array, "*units"]:
    """The log-likelihood of the data, with missing cells integrated out.

    `per="subject"` gives its terms in the order of `data.ids`, and `per="row"` in the order of the
    user's table, each row given the earlier ones. Subject weights multiply the terms. Derivatives
    are with respect to the model; the data are constants.
    """
    if per not in (None, "subject", "row"):
        raise ValueError(f'per must be None, "subject" or "row", but is {per!r}.')
    data = prepare(model, data)
    if per is None:
        total = total_log_likelihood(model, data)
        rows.check_possible(model, data, total)
        return total
    terms = decode(rows.filter_task, model, data)[1]
    if data.row_is_given is not None:
        terms = jnp.where(data.row_is_given, 0, terms)
    if per == "row":
        return terms
    return jax.ops.segment_sum(terms, data.row_subjects, len(data.subject_weights))


def total_log_likelihood(model: HMM, data: Prepared) -> Scalar:
    """Unchecked: -inf for impossible data."""
    # Calling a function with a custom derivative takes a millisecond, even if none is asked for.
    return (_differentiable_score if is_tracing() else score)(model, data)


@jax.custom_jvp
def _differentiable_score(model: HMM, data: Prepared) -> Scalar:
    return score(model, data)


@_differentiable_score.defjvp
def _(primals: tuple[HMM, Prepared], tangents: tuple[HMM, Any]) -> tuple[Scalar, Scalar]:
    # Fisher's identity: the gradient is that of the complete-data objective under the posterior.
    model, data = primals
    statistics = collect(_gradient_reader, model, data)
    return statistics.log_likelihood, _slope(model, statistics, tangents[0])


@compiled
def _slope(model: HMM, statistics: Statistics, direction: HMM) -> Scalar:
    def chain_objective(chain: list[Any]) -> Scalar:
        counts = statistics.terms[:2]
        return jnp.asarray(sum(t.objective(n, None) for t, n in zip(chain, counts, strict=True)))

    gradient = [jax.grad(chain_objective)(model.terms()[:2]), statistics.terms[2:]]
    pairs = zip(jax.tree.leaves(gradient), jax.tree.leaves(direction), strict=True)
    total = jnp.asarray(sum((slope * step).sum() for slope, step in pairs))
    return total if statistics.given is None else total - _slope(model, statistics.given, direction)


def _gradient_reader(factor: AbstractFactor, shared: Any) -> Reader:
    return factor.gradient_reader(shared)
