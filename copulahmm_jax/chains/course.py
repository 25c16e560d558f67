"""The course that covariates take from a row on, while some of them advance with time."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from copulahmm_jax.data.advancing import is_stepwise, kinks
from copulahmm_jax.data.covariates import LevelCodes
from copulahmm_jax.data.design import Design
from copulahmm_jax.data.formula import parse
from copulahmm_jax.data.levels import Level
from copulahmm_jax.data.transforms import namespace
from copulahmm_jax.errors import ModelError
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.linear import term_names
from copulahmm_jax.parameters.regression import AbstractRegression, AwaitingEffects

# Each advancing covariate, and how much it grows in a unit of time.
Paces = tuple[tuple[str, float], ...]
# What a chain stores in place of paces until a table, or a fit, says which covariates advance.
LEFT_OUT = "left out"


def checked_paces(advancing: object) -> Paces:
    """Return the argument `advancing` as sorted pairs, or raise if it is no mapping of numbers."""
    pairs = [*advancing.items()] if isinstance(advancing, Mapping) else advancing
    is_valid = isinstance(pairs, list | tuple) and all(
        isinstance(pair, tuple)
        and len(pair) == 2
        and isinstance(pair[0], str)
        and isinstance(pair[1], numbers.Real)
        and np.isfinite(float(pair[1]))
        for pair in pairs
    )
    if not (is_valid and isinstance(pairs, list | tuple)):
        raise ModelError(
            "advancing must say how much each covariate grows in a unit of time, as in "
            f'{{"age": 1}}, or be {{}} to hold them all. It is {advancing!r:.80}.'
        )
    return tuple(sorted((name, float(pace)) for name, pace in pairs))


class Course(eqx.Module):
    """The covariates of one regression on some rows, coded as in a `Batch`, and their paces."""

    columns: dict[str, Float[AnyArray, "*rows"]]
    paces: Paces = eqx.field(static=True)
    design: Design = eqx.field(static=True)
    names: tuple[str, ...] | None = eqx.field(static=True)
    codes: tuple[tuple[str, tuple[tuple[Level, float], ...]], ...] = eqx.field(static=True)
    # Each row's z, which follow the terms of a regression with random effects.
    effects: Float[AnyArray, "effects rows"] | AwaitingEffects | None = None

    @staticmethod
    def of(
        regression: AbstractRegression,
        columns: Mapping[str, AnyArray],
        paces: Mapping[str, float],
        codes: LevelCodes,
    ) -> "Course":
        """Return the course from these values. What the regression does not read is left out."""
        read = regression.design.columns
        return Course(
            {name: columns[name] for name in read},
            tuple((name, paces[name]) for name in read if name in paces),
            regression.design,
            term_names(regression),
            tuple((name, tuple(codes[name].items())) for name in read if name in codes),
        )

    def awaiting(
        self, regression: AbstractRegression, subjects: Int[AnyArray, "blocks rows"] | None
    ) -> Self:
        """Return the course of some blocks with room for the regression's random effects."""
        if not regression.n_effects:
            return self
        like = next(iter(self.columns.values()))
        return replace(self, effects=AwaitingEffects(like[:, None][:, :0], subjects))

    @property
    def is_stepwise(self) -> bool:
        """Whether the terms are constant between their `breaks`."""
        if self.design.formula is None:
            return not self.paces
        factors = parse(self.design.formula).factors.values()
        return all(is_stepwise(factor, dict(self.paces)) for factor in factors)

    def after(self, time: Float[AnyArray, "*rows"] | float) -> Self:
        """Return the course from so much later."""
        grown = {name: self.columns[name] + pace * time for name, pace in self.paces}
        return replace(self, columns=self.columns | grown)

    def terms(
        self, times: Float[AnyArray, "nodes rows"], inside: Float[AnyArray, " rows"]
    ) -> Float[AnyArray, "nodes rows terms"]:
        """Return the terms at these times from each row.

        Comparisons are made at the time `inside`, so that a step which ends at a jump of some
        term does not see what lies beyond it.
        """
        lifted = replace(self, columns={name: x[None] for name, x in self.columns.items()})
        now, compared = lifted.after(times).columns, lifted.after(inside[None]).columns
        terms = self.design.evaluate(now, self.names, self._level_codes, compared)
        xp = namespace(terms)
        parts = [terms] if self.effects is None else [terms, xp.asarray(self.effects).T]
        return xp.concatenate([xp.broadcast_to(x, (*times.shape, x.shape[-1])) for x in parts], -1)

    def breaks(self) -> Float[AnyArray, "breaks rows"]:
        """Return the times from each row at which a term jumps or bends. They may be negative."""
        (like, *_), crossings = self.columns.values(), []
        xp = namespace(*self.columns.values())
        if self.design.formula is not None and self.paces:
            unit = 1 / min(abs(pace) for _, pace in self.paces)
            now, later = (
                self.design.array_covariates(course.columns, self.names, self._level_codes)
                for course in (self, self.after(unit))
            )
            for text, line in kinks(parse(self.design.formula), dict(self.paces), now.states):
                start = now.evaluate(text, line)
                fall = start - later.evaluate(text, line)
                crossings.append(xp.where(fall != 0, start * unit / (fall + (fall == 0)), -1))
        return xp.stack([xp.full_like(like, -1), *crossings])

    @property
    def _level_codes(self) -> LevelCodes:
        return {name: dict(codes) for name, codes in self.codes}
