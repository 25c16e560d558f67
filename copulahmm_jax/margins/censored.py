"""Values that are known only to lie beyond a bound."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Scalar

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import ModelError
from copulahmm_jax.margins.base import AbstractMargin, Column, Sides, Values
from copulahmm_jax.margins.wrapper import AbstractWrapper


class Censored(AbstractWrapper):
    """`margin`, with yes/no columns that mark the cells which are only bounds.

    Where `right_flag` is 1 the true value exceeds the cell's, and the likelihood is 1 - F(y).
    Where `left_flag` is 1 it is at most the cell's, and the likelihood is F(y). The flags are not
    modelled: censoring is taken to say nothing more of the value, and `simulate` writes zeros.
    """

    right_flag: str | None = eqx.field(static=True)
    left_flag: str | None = eqx.field(static=True)

    def __init__(
        self, margin: AbstractMargin, right_flag: str | None = None, left_flag: str | None = None
    ):
        self.margin, self.right_flag, self.left_flag = margin, right_flag, left_flag
        names = [*self._flags.values()]
        if not names or not all(isinstance(n, str) for n in names) or right_flag == left_flag:
            raise ModelError(
                "Censored needs the name of a yes/no column as right_flag or left_flag, or two "
                f"different ones, but has right_flag={right_flag!r} and left_flag={left_flag!r}."
            )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            # `fit` may have added this wrapper, and the parameters read back as they were written.
            margin = vars(self).get("margin")
            if isinstance(margin, AbstractMargin) and name in margin.own_parameters():
                return getattr(margin, name)
            raise AttributeError(f"'Censored' object has no attribute {name!r}")

    @property
    def _flags(self) -> dict[int, str]:
        flags = {1: self.right_flag, -1: self.left_flag}
        return {side: flag for side, flag in flags.items() if flag is not None}

    @property
    def is_censored(self) -> bool:
        return True

    def normal_score(self, y: Scalar) -> Scalar:
        return self.margin.normal_score(y)

    def events(self, column: str) -> list[str]:
        words = {1: "above", -1: "at most"}
        return [f"{column} {words[side]} its value where {f}" for side, f in self._flags.items()]

    def sides(self, panel: Panel, column: str) -> Int[np.ndarray, " rows"]:
        is_seen, sides = ~panel.is_blank(column), np.zeros(panel.n_rows, np.int8)
        for side, flag in self._flags.items():
            flags = panel.flags(flag)
            if (unknown := np.flatnonzero(is_seen & np.isnan(flags))).size:
                problem = (
                    f"this flag is blank, so the value of {column!r} may or may not be censored. "
                    "Write 0 if it is exact and 1 if it is a bound, or leave the value blank too."
                )
                raise panel.error(unknown, flag, problem)
            is_flagged = is_seen & (flags == 1)
            if (both := np.flatnonzero(is_flagged & (sides != 0))).size:
                problem = f"{self.right_flag!r} is set too, and a value has one bound. Clear one."
                raise panel.error(both, flag, problem)
            sides[is_flagged] = side
        return sides

    def write(self, values: Column, column: str) -> dict[str, Any]:
        flags = {flag: np.zeros(len(values), int) for flag in self._flags.values()}
        return super().write(values, column) | flags

    def from_arrays(self, columns: Mapping[str, Array], column: str) -> tuple[Values, Sides]:
        """Return the values and their sides. A cell that a table would refuse has probability 0."""
        values, _ = self.margin.from_arrays(columns, column)
        sides, is_invalid = jnp.zeros(values.shape, jnp.int8), values < min(self.support[0], 0)
        for side, name in self._flags.items():
            flag = jnp.asarray(columns[name])
            is_invalid |= (flag != 0) & ((flag != 1) | (sides != 0))
            sides = jnp.where(flag == 1, side, sides)
        is_seen = ~jnp.isnan(values)
        # Traced code cannot raise, so such a cell is read as lying above infinity.
        sides = jnp.where(is_seen, jnp.where(is_invalid, 1, sides), 0)
        return jnp.where(is_seen & is_invalid, jnp.inf, values), sides

    def to_arrays(self, value: Values, column: str) -> dict[str, Array]:
        flags = dict.fromkeys(self._flags.values(), jnp.zeros_like(value))
        return self.margin.to_arrays(value, column) | flags
