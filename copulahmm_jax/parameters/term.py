"""A term of EM's objective: a part whose parameters answer to their own statistics."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.numerics.sums import ratio
from copulahmm_jax.parameters.constraints import smallest_probability
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import Part, Tree, expand, parameters_of
from copulahmm_jax.parameters.vectors import (
    along_coordinates,
    moved,
    newton_solver,
    stack,
    unstack,
)

# Maps one array for each parameter to one array for each parameter.
Preconditioner = Callable[[list[Array]], list[Array]]
MAX_NEWTON_STEPS = 60


def no_data() -> float:
    """An expected count below this is none: its parameters stay where they are."""
    return float(jnp.finfo(float).eps) ** 0.75


class Prior(NamedTuple):
    """The penalty in force: pseudo-rows by state, and the summary of the data that they imitate."""

    rows: Float[Array, " states"]
    spread: Any


class AbstractTerm(Part):
    # Information that every dimensionless coordinate is credited with, to bound its step.
    ridge: ClassVar[float] = 1.0

    def is_sure(self, following: Self, statistics: Any) -> Any:
        """Whether the step to `following` is known to gain, so that no pass need check it."""
        return self.is_exact

    @property
    def is_exact(self) -> bool:
        """Whether `maximise` is sure to raise the true objective, and not only a model of it."""
        return True

    @abc.abstractmethod
    def objective(self, statistics: Any, prior: Prior) -> Scalar:
        """The expected complete-data log-likelihood and the penalty, up to a constant."""

    @abc.abstractmethod
    def maximise(self, statistics: Any, prior: Prior) -> Self: ...

    def revived(self, statistics: Any, slopes: list[Array]) -> tuple[Self, Any]:
        """With any entry lifted that should grow but is too near 0 to move, and whether any was.

        `slopes` are the likelihood's, in each parameter's search coordinates.
        """
        return self, False

    def gradient(self, statistics: Any, prior: Prior) -> Float[Array, "states p"]:
        """Of `objective`, in each state's stacked coordinates."""
        expanded = expand(self)
        at = jnp.zeros_like(stack(expanded))
        return jax.grad(lambda step: moved(expanded, step).objective(statistics, prior))(at)

    def information(self, statistics: Any, prior: Prior) -> Float[Array, "states p p"]:
        """Minus the Hessian of `objective`, in the same coordinates."""
        expanded = expand(self)
        _, hessian = along_coordinates(
            lambda step: moved(expanded, step).gradient(statistics, prior),
            jnp.zeros_like(stack(expanded)),
        )
        return -hessian.swapaxes(0, 1)

    def preconditioner(self, statistics: Any, prior: Prior) -> Preconditioner:
        """Divides by the complete-data information, in search coordinates."""
        stretches = []
        for p in parameters_of(self):
            point = p.layout.constraint.to_search(p.coordinates)
            _, slope = jax.jvp(p.layout.constraint.from_search, (point,), (jnp.ones_like(point),))
            stretches.append(jnp.where(p.layout.live, slope, 0))
        stretch = stack(self, stretches)
        information = self.information(statistics, prior) * stretch[:, None] * stretch[..., None]
        solve = newton_solver(self, information, self.ridge)
        return lambda arrays: unstack(
            self, solve(stack(self, arrays)), [jnp.zeros_like(a) for a in arrays]
        )


class AbstractCounts(AbstractTerm):
    """A term with one parameter, of probabilities, whose statistics are expected counts."""

    @property
    def log_probs(self) -> Float[Array, "*rows outcomes"]:
        return parameters_of(self)[0].coordinates

    def objective(self, statistics: Float[Array, "*rows outcomes"], prior: Prior) -> Scalar:
        return (statistics * jnp.where(self.log_probs > -jnp.inf, self.log_probs, 0)).sum()

    def maximise(self, statistics: Float[Array, "*rows outcomes"], prior: Prior) -> Self:
        ((name, probs),) = self.own_parameters().items()
        return self.replace(**{name: fit_counts(probs, statistics)})

    def preconditioner(self, statistics: Any, prior: Prior) -> Preconditioner:
        (probs,) = parameters_of(self)
        information = 4 * probs.pool(statistics).sum(-1, keepdims=True) + 1
        return lambda arrays: [probs.pool(arrays[0]) / information]


def fit_counts(probs: Parameter, counts: Float[Array, "*rows outcomes"]) -> Parameter:
    """Share out each row's live mass as its counts are; a row without counts stays."""
    counts = probs.pool(counts)
    total = counts.sum(-1, keepdims=True)
    share = jnp.maximum(ratio(counts, total), smallest_probability())
    return probs.with_value(share, total > no_data())


def ascend(part: Tree, objective: Callable[[Tree], Scalar]) -> Tree:
    """Maximise a cheap, smooth objective by Newton's method. It never returns a lower point.

    Only the last step is differentiated, which at a maximum gives the implicit derivative.
    """
    start, unravel = ravel_pytree(part)
    if not start.size:
        return part
    value, constants = jax.closure_convert(lambda x: objective(unravel(x)), start)
    eps = jnp.finfo(start.dtype).eps
    lengths = jnp.append(0.5 ** jnp.arange(20), 0)

    def newton(x: Array, constants: Any) -> Array:
        slope = jax.grad(value)(x, *constants)
        curvature = jax.hessian(value)(*lax.stop_gradient((x, *constants)))
        scale = lax.rsqrt(abs(jnp.diagonal(curvature)) + no_data())
        sizes, axes = jnp.linalg.eigh(curvature * scale * scale[:, None])
        step = scale * (axes @ ((scale * slope) @ axes / (abs(sizes) + eps**0.75)))
        step /= lax.stop_gradient(jnp.maximum(abs(step).max() / 2, 1))
        values = jax.vmap(lambda t: value(x + t * step, *constants))(lengths)
        return x + lengths[jnp.argmax(values >= values[-1] - 16 * eps * abs(values[-1]))] * step

    def iterate(carry):
        x, _, count = carry
        still = lax.stop_gradient(constants)
        following = newton(x, still)
        before, after = value(x, *still), value(following, *still)
        return following, after - before > 4 * eps * abs(after), count + 1

    carry = (lax.stop_gradient(start), jnp.array(True), 0)
    near, *_ = lax.while_loop(
        lambda carry: carry[1] & (carry[2] < MAX_NEWTON_STEPS), iterate, carry
    )
    return unravel(newton(near, constants))
