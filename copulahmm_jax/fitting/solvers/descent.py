"""Steps of an optax optimizer, with their evaluations counted."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import optax
from jax import lax
from jaxtyping import Scalar

from copulahmm_jax.errors import ModelError
from copulahmm_jax.model import search_space
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.search_space import Point
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.part import Tree

Optimizer = optax.GradientTransformation


class Chart(eqx.Module):
    """The optimizer's view: offsets from `origin` in `units`, and a loss by the row.

    One learning rate then suits every parameter and any size of data.
    """

    model: HMM
    origin: Point
    units: Point
    n_rows: Scalar

    def model_at(self, offset: Point) -> HMM:
        return search_space.at_point(self.model, self.origin + self.units * offset)


class Loss(eqx.Module):
    chart: Chart
    objective: Callable[..., Scalar] = eqx.field(static=True)
    arguments: tuple

    def __call__(self, offset: Point) -> Scalar:
        return -self.objective(self.chart.model_at(offset), *self.arguments) / self.chart.n_rows


class Position(NamedTuple):
    offset: Point
    loss: Scalar
    gradient: Point

    def promise(self, chart: Chart) -> Scalar:
        """About what a step of EM would gain from here, in nats."""
        return chart.n_rows * (self.gradient**2).sum() / 2


def check_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, optax.GradientTransformation | None):
        raise ModelError(f"optimizer must be optax's, such as optax.adam(0.05): {optimizer!r}.")


@compiled
def evaluate(loss: Loss, offset: Point) -> Position:
    return Position(offset, *jax.value_and_grad(loss)(offset))


def begin(optimizer: Optimizer, offset: Point) -> Any:
    return _strongly_typed(optimizer.init(offset))


def update(optimizer: Optimizer, loss: Loss, here: Position, state: Any) -> tuple[Point, Any]:
    """The optimizer's move, and its next state."""
    move, state = optax.with_extra_args_support(optimizer).update(
        here.gradient, state, here.offset, value=here.loss, grad=here.gradient, value_fn=loss
    )
    return move, _strongly_typed(state)  # pyright: ignore[reportReturnType]


def line_search_steps(state: Any) -> Any:
    """The evaluations that the latest update made; None for an optimizer that makes none."""
    return optax.tree.get(state, "num_linesearch_steps")


@functools.cache
def has_line_search(optimizer: Optimizer) -> bool:
    state = jax.eval_shape(optimizer.init, jax.ShapeDtypeStruct((1,), "float32"))
    return line_search_steps(state) is not None


def _strongly_typed(state: Tree) -> Tree:
    """optax starts some counters weakly typed, so a second step would compile again."""
    return jax.tree.map(lambda leaf: lax.convert_element_type(leaf, jax.typeof(leaf).dtype), state)
