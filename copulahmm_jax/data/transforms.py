"""Functions of a covariate that learn from the data: centring, polynomials and splines.

Each is `learn(x, **options) -> state` and `apply(x, state, **options)`, over formulaic's own.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

State = tuple[tuple[float, ...], ...]
Values = Float[np.ndarray, " rows"]
Basis = Float[np.ndarray, "rows functions"]


class Check(NamedTuple):
    holds: Callable[[Any], bool]
    wanted: str


class Recipe(NamedTuple):
    learn: Callable[..., State]
    apply: Callable[..., Values | Basis]
    options: dict[str, Check]
    """In the order in which they may be given by position."""
    is_basis: bool = False
    needs_data: Callable[..., bool] = lambda **options: True


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _whole(least: int, most: int) -> Check:
    return Check(
        lambda value: type(value) is int and least <= value <= most,
        f"a whole number from {least} to {most}",
    )


def _learn_scale(x: Values) -> State:
    if not np.ptp(x):
        raise ValueError("the column is constant")
    return ((float(x.mean()), float(x.std(ddof=1))),)


def _scale(x: Values, state: State) -> Values:
    [(mean, deviation)] = state
    return (x - mean) / deviation


def _center(x: Values, state: State) -> Values:
    [(mean,)] = state
    return x - mean


def _learn_poly(x: Values, degree: int = 1, raw: bool = False) -> State:
    from formulaic.transforms import poly

    if raw:
        return ()
    if len(np.unique(x)) <= degree:
        raise ValueError(f"degree {degree} needs more than {degree} distinct values")
    state: dict[str, Any] = {}
    poly(x, degree, _state=state)
    return tuple(tuple(float(v) for _, v in sorted(state[k].items())) for k in ("alpha", "norms2"))


def _poly(x: Values, state: State, degree: int = 1, raw: bool = False) -> Basis:
    from formulaic.transforms import poly

    learned = {} if raw else dict(zip(("alpha", "norms2"), state, strict=True))
    return np.asarray(poly(x, degree, raw, _state=learned))


def _learn_bs(x: Values, degree: int = 3, **options: Any) -> State:
    from formulaic.transforms import basis_spline

    state: dict[str, Any] = {}
    basis_spline(x, degree=degree, extrapolation="clip", _state=state, **options)
    return (tuple(map(float, state["knots"][degree:-degree])),)


def _bs(x: Values, state: State, degree: int = 3, **_: Any) -> Basis:
    """B-splines, continued as straight lines: a cubic's own continuation soon runs away."""
    from scipy.interpolate import BSpline

    knots = _checked_knots(*state)
    spline = BSpline(np.pad(knots, degree, "edge"), np.eye(len(knots) + degree - 1)[:, 1:], degree)
    inside = np.clip(x, knots[0], knots[-1])
    basis, beyond = spline(inside), x != inside
    basis[beyond] += (x - inside)[beyond, None] * spline(inside[beyond], nu=1)
    return basis


def _learn_cr(x: Values, **options: Any) -> State:
    from formulaic.transforms import natural_cubic_spline

    # Uncentred, the functions add up to 1 and repeat the baseline.
    state: dict[str, Any] = {}
    natural_cubic_spline(x, _state=state, **options | {"constraints": "center"})
    return tuple(map(float, state["knots"])), tuple(map(float, state["constraints"][0]))


def _cr(x: Values, state: State, **_: Any) -> Basis:
    from formulaic.transforms import natural_cubic_spline

    knots, centring = state
    learned = {"knots": _checked_knots(knots), "constraints": np.array([centring])}
    basis = natural_cubic_spline(x, lower_bound=knots[0], upper_bound=knots[-1], _state=learned)
    return np.column_stack(list(basis.values()))


def _checked_knots(knots: tuple[float, ...]) -> Float[np.ndarray, " knots"]:
    if not 2 <= len(knots) <= 2 + _MAX_KNOTS or (np.diff(knots) <= 0).any():
        raise ValueError("its knots and bounds are not distinct and in ascending order")
    return np.array(knots)


_MAX_KNOTS = 50
_NUMBER = Check(_is_number, "a number")
_KNOTS = Check(
    lambda value: type(value) is tuple and len(value) <= _MAX_KNOTS and all(map(_is_number, value)),
    f"a list of at most {_MAX_KNOTS} numbers",
)
_SIZE = {"df": _whole(1, _MAX_KNOTS), "knots": _KNOTS}
_BOUNDS = {"lower_bound": _NUMBER, "upper_bound": _NUMBER}

TRANSFORMS = {
    "center": Recipe(lambda x: ((float(x.mean()),),), _center, {}),
    "scale": Recipe(_learn_scale, _scale, {}),
    "poly": Recipe(
        _learn_poly,
        _poly,
        {"degree": _whole(1, 10), "raw": Check(lambda value: type(value) is bool, "True or False")},
        is_basis=True,
        needs_data=lambda raw=False, **_: not raw,
    ),
    "bs": Recipe(
        _learn_bs,
        _bs,
        {**_SIZE, "degree": _whole(1, 5), **_BOUNDS},
        is_basis=True,
        needs_data=lambda **options: "df" in options or not options.keys() >= _BOUNDS.keys(),
    ),
    "cr": Recipe(
        _learn_cr,
        _cr,
        {**_SIZE, **_BOUNDS, "constraints": Check(lambda value: value == "center", "'center'")},
        is_basis=True,
    ),
}
