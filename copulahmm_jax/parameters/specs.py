"""What a user may write in place of a parameter's value."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from copulahmm_jax.errors import ModelError


@dataclass(frozen=True)
class Spec:
    """A value, the mask of the entries to hold, and the axes along which it is tied."""

    value: Any = None
    hold: Any = False
    ties: tuple[int, ...] = ()


class AbstractDependence(abc.ABC):
    """What `linear` and `network` return."""

    @abc.abstractmethod
    def stored(self, constraint: Any, name: str) -> Any:
        """The regression that stands for a parameter in this range."""

    @abc.abstractmethod
    def map(self, change: Callable[[Any], Spec]) -> "AbstractDependence":
        """The same, with `change` applied to each value of the parameter's shape."""


def as_spec(value: Any) -> Spec:
    if isinstance(value, AbstractDependence):
        raise ModelError(
            "linear() and network() cannot stand inside fixed(), shared() or each other, or for a "
            "covariance. Write linear(formula, baseline=fixed(...), coefficients=shared())."
        )
    return value if isinstance(value, Spec) else Spec(value)


def fixed(value: Any, where: Any = None) -> Spec:
    """Hold a parameter at `value`, or only its entries under the mask `where`.

    Held entries are not estimated, not counted and not leaves of the model. A correlation or a
    covariance is held by whole states.
    """
    inner = as_spec(value)
    if inner.value is None:
        raise ModelError("fixed() needs the value to hold.")
    mask = np.asarray(True if where is None else where)
    if mask.dtype != bool and (mask.size == 1 or not np.isin(mask, (0, 1)).all()):
        raise ModelError(
            f"fixed() takes a mask as `where`, and not positions: {where!r:.60}. Write True for "
            "each entry to hold and False for the others, as in where=[False, True, False]."
        )
    return Spec(inner.value, True if where is None else where, inner.ties)


def shared(value: Any = None) -> Spec:
    """Tie a parameter across states. `value`, if given, is its one starting value."""
    inner = as_spec(value)
    return Spec(inner.value, inner.hold, (0,))
