"""Random models made of all the parts, and awkward tables drawn from them.

One seed fixes a model's structure and held values, and another its free values. So the draws of a
structure share their compiled code.
"""

import dataclasses

import numpy as np
import pandas as pd

import copulahmm_jax as ch
from tests import oracle
from tests.combinations import laws
from tests.combinations.written import TERMS, Written, mapped, nodes

SUBJECTS, VISITS = 96, 4
_LOC, _SCALE, _SHAPE = ("real", -3, 3), ("positive", 0.6, 1.5), ("positive", 1.2, 5)
_PROBABILITY = ("probability", 0.15, 0.6)
MARGINS = {
    "Normal": {"loc": _LOC, "scale": _SCALE},
    "StudentT": {"df": ("positive", 3, 8), "loc": _LOC, "scale": _SCALE},
    "Gumbel": {"loc": ("real", -1, 1), "scale": ("positive", 1, 2)},
    "LogNormal": {"loc": ("real", 0, 1.5), "scale": ("positive", 0.4, 0.9)},
    "Exponential": {"rate": ("positive", 0.2, 1.2)},
    "Gamma": {"concentration": _SHAPE, "rate": _SCALE},
    "Weibull": {"concentration": ("positive", 0.8, 2), "scale": _SHAPE},
    "Beta": {"concentration1": _SHAPE, "concentration0": _SHAPE},
    "Poisson": {"rate": _SHAPE},
    "NegativeBinomial": {"mean": _SHAPE, "concentration": _SHAPE},
    "Bernoulli": {"probs": _PROBABILITY},
    "Categorical": {},
}
COPULAS = {
    "Gaussian": {},
    "StudentT": {"df": ("positive", 3, 8)},
    "Clayton": {"theta": ("positive", 0.3, 2)},
    "Gumbel": {"theta": ("above one", 1.2, 2.2)},
    "Joe": {"theta": ("above one", 1.2, 2.2)},
    "Frank": {"theta": ("positive", 1, 5)},
}


class Generator:
    def __init__(self, structure, draw):
        self.rng = np.random.default_rng(structure)
        self.values = np.random.default_rng([structure, draw, 1])
        self.n_states = self.pick([1, 2, 2, 2, 2, 3, 3])
        # A third of the models have no covariates, and so take the closed forms.
        self.regressed = self.pick([0, 0.15, 0.4])
        self.names = iter("abcdefghijk")
        self.kinds = {}

    def pick(self, options):
        return [*options][self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def written(self, range_, draw, can_regress=True, can_share=True):
        """`draw` gives a value from a random generator, with the state as its first axis."""
        value, constant = draw(self.values), draw(self.rng)
        form = self.pick(["free"] * 7 + ["fixed", "part fixed"] + ["shared"] * 2 * can_share)
        held = None
        if form == "shared":
            value = np.repeat(value[:1], len(value), 0)
        elif form != "free":
            is_held = (np.arange(len(value)) == self.rng.integers(len(value))) | (form == "fixed")
            held = np.broadcast_to(is_held.reshape(-1, *[1] * (value.ndim - 1)), value.shape)
            held = held | (value.ndim == 1 and range_ == "simplex")
            value = np.where(held, constant, value)
        written = Written(value, range_, held, form == "shared")
        if can_regress and self.chance(self.regressed):
            return dataclasses.replace(written, slopes=self.slopes(value, range_, can_share))
        return written

    def slopes(self, value, range_, can_share):
        moves = (value != 0) | (range_ == "real")
        if range_ == "correlation":
            moves = moves & np.tri(value.shape[-1], k=-1, dtype=bool)
        elif range_ in ("simplex", "stochastic"):
            reference = moves & (moves.cumsum(-1) == 1)
            if range_ == "stochastic":
                stays = moves & np.eye(len(value), dtype=bool)
                reference = np.where(stays.any(1, keepdims=True), stays, reference)
            moves = moves & ~reference
        form = self.pick(["free"] * 4 + ["fixed"] + ["shared"] * 2 * can_share)
        slopes = {}
        for term in [*TERMS][: self.pick([1, 1, 2])]:
            is_held = form == "fixed" and term == "x"
            slope = (self.rng if is_held else self.values).uniform(-0.3, 0.3, value.shape) * moves
            slope = np.repeat(slope[:1], len(slope), 0) if form == "shared" else slope
            held = np.ones(value.shape, bool) if is_held else None
            slopes[term] = Written(slope, held=held, is_shared=form == "shared")
        return slopes

    def uniform(self, shape, range_, low, high):
        """Each state keeps to its own part of the range, so that the data tell them apart."""
        n_states = np.ravel(shape)[0]
        part = self.rng.permutation(n_states)

        def draw(rng):
            share = (2 * part + rng.random(shape).T).T / (2 * n_states - 1)
            return low + share * (high - low)

        return self.written(range_, draw)

    def probs(self, mask, range_="simplex", can_regress=True):
        def draw(rng):
            values = rng.uniform(0.3, 1, mask.shape) * mask
            return values / values.sum(-1, keepdims=True)

        can_share = range_ == "simplex" and mask.ndim == 2 and bool(mask.all())
        return self.written(range_, draw, can_regress, can_share)

    def with_a_zero(self, n_states, size):
        mask = np.ones((n_states, size))
        if n_states > 1 and self.chance(0.3):
            mask[self.rng.integers(n_states), self.rng.integers(size)] = 0
        return mask

    def kind(self, column):
        """A family and its wrappers. A column keeps them in every branch."""
        family, wrappers = self.pick(MARGINS), {}
        if family not in laws.DISCRETE and self.chance(0.25):
            step = 0.1 if family == "Beta" else self.pick([0.5, 1])
            wrappers["Rounded"] = {"step": step, "how": self.pick(oracle.INTERVALS)}
        if family not in ("Bernoulli", "Categorical") and self.chance(0.2):
            wrappers["ZeroInflated"] = {}
        if self.chance(0.2):
            sides = self.pick([["right"], ["left"], ["right", "left"]])
            wrappers["Censored"] = {f"{side}_flag": f"{column}_{side}" for side in sides}
        order = self.rng.permutation(len(wrappers))
        return self.kinds.setdefault(column, (family, dict([*wrappers.items()][j] for j in order)))

    def margin(self, column, n_states):
        family, wrappers = self.kind(column)
        parameters = {name: self.uniform(n_states, *own) for name, own in MARGINS[family].items()}
        if family == "Categorical":
            parameters["probs"] = self.probs(self.with_a_zero(n_states, len(laws.LEVELS)))
        if "ZeroInflated" in wrappers:
            wrappers = wrappers | {"ZeroInflated": {"probs": self.uniform(n_states, *_PROBABILITY)}}
        return laws.Margin(family, parameters, wrappers)

    def copula(self, size):
        family = self.pick([*COPULAS, "Gaussian"])
        ranges = {"theta": ("signed", -5, 5)} if (family, size) == ("Frank", 2) else COPULAS[family]
        parameters = {name: self.uniform(self.n_states, *own) for name, own in ranges.items()}

        def correlation(rng):
            rows = np.tril(rng.uniform(-0.8, 0.8, (self.n_states, size, size)), -1) + np.eye(size)
            rows /= np.linalg.norm(rows, axis=-1, keepdims=True)
            return rows @ rows.mT

        if "theta" not in parameters:
            parameters["correlation"] = self.written("correlation", correlation)
        is_rotated = self.chance(0.3)
        return laws.Copula(
            family, parameters, [is_rotated and self.chance(0.6) for _ in range(size)]
        )

    def normal(self, columns):
        size, structure = len(columns), "".join(map(self.pick, ["EV", "EV", "AI"]))
        bands = self.pick([None, None, *range(size)])
        below = np.tri(size, k=-1) - np.tri(size, k=-1 - (size if bands is None else bands))
        t_states, d_states = (self.n_states if letter == "V" else 1 for letter in structure[:2])
        t_factor = np.eye(size) + below * self.values.uniform(-0.8, 0.8, (t_states, size, size))
        d_factor = self.values.uniform(0.5, 2, (d_states, 1, size if structure[2] == "A" else 1))
        root = np.linalg.inv(t_factor) * np.sqrt(d_factor)
        covariance = Written(np.broadcast_to(root @ root.mT, (self.n_states, size, size)))
        loc = self.uniform((self.n_states, size), *_LOC)
        self.kinds |= dict.fromkeys(columns, ("Normal", {}))
        return laws.MultivariateNormal(columns, loc, covariance, structure, bands)

    def block(self, columns):
        kind = self.pick(["independent"] + ["copula"] * 3 * (len(columns) > 1) + ["normal"])
        if kind == "normal" and all(self.kinds.get(c) in (None, ("Normal", {})) for c in columns):
            return self.normal(columns)
        margins = {column: self.margin(column, self.n_states) for column in columns}
        return laws.Joint(margins, self.copula(len(columns)) if kind == "copula" else None)

    def columns(self, sizes):
        return [next(self.names) for _ in range(self.pick(sizes))]

    def gated(self):
        columns, levels = self.columns([1, 2, 2]), self.pick([[0, 1], ["ward", "icu"]])
        first = self.block(columns)
        branches = {levels[0]: first, levels[1]: self.block(columns[: self.pick([1, 2])])}
        return oracle.Gated("gate", branches, self.probs(self.with_a_zero(self.n_states, 2)))

    def missingness(self, columns):
        by, time = self.pick(["state", "column"]), self.pick(["constant", "visit", "linear"])
        shape = (self.n_states, *[len(columns)] * (by == "column"))
        probs = self.uniform((*shape, *[VISITS] * (time == "visit")), "probability", 0.1, 0.3)
        slope = self.uniform(shape, "real", -0.1, 0.1) if time == "linear" else None
        return laws.Missingness(columns, by, time, probs, slope)

    def emission(self):
        kind = self.pick(["block", "block", "block", "gated", "product"])
        parts = [self.gated() if kind == "gated" else self.block(self.columns([1, 2, 2, 2, 3]))]
        if kind == "product":
            parts.append(self.gated() if self.chance(0.3) else self.block(self.columns([1])))
        if self.chance(0.2):
            parts.append(self.missingness(["a"] if kind == "gated" else parts[0].columns))
        return oracle.Product(parts) if len(parts) > 1 else parts[0]

    def endpoint(self, name):
        form = self.pick(["plain", "after visit", "emission"])
        column = self.pick(["a", f"cause_{name}"])
        emission = laws.Joint({column: self.margin(column, 1)}) if form == "emission" else None
        return oracle.Endpoint(name, form == "after visit", emission)

    def model(self):
        hidden, is_timed, emission = self.n_states, self.chance(0.4), self.emission()
        endpoints = [self.endpoint(name) for name in ["died", "left"][: self.pick([0, 0, 1, 1, 2])]]
        size, is_stationary = hidden + len(endpoints), not endpoints and self.chance(0.4)
        # Staying is likely, and endpoints are rare.
        weights = np.where(np.arange(size) < hidden, 1 + 3 * np.eye(size), 0.4)
        weights[:hidden] *= np.maximum(self.with_a_zero(hidden, size), is_stationary and hidden < 3)
        weights[hidden:] = np.eye(size)[hidden:]
        if is_timed:
            rates = weights * (1 - np.eye(size)) * (np.arange(size) < hidden)[:, None]

            def draw(rng):
                return rates * rng.uniform(0.05, 0.3, rates.shape)

            moves = self.written("positive", draw, not is_stationary, can_share=False)
        else:
            moves = self.probs(weights, "stochastic", can_regress=not is_stationary)
        first = self.with_a_zero(hidden, hidden)[0]
        initial = "stationary" if is_stationary else self.probs(first)
        return laws.HMM(emission, hidden, initial, moves, is_timed, endpoints)


def recipe(structure, draw=0):
    """A `laws.HMM` whose parameters are `Written`."""
    return Generator(structure, draw).model()


def given(recipe):
    return mapped(Written.given, recipe).build()


def blank(recipe):
    return mapped(Written.blank, recipe).build()


def panel(table):
    roles = {"weight": "w", "state": "known", "given": "given"}
    roles = {role: column for role, column in roles.items() if column in table}
    return ch.Panel.from_frame(table, id="id", time="time", **roles)


def table(recipe, seed):
    """Simulated, and then perhaps censored, blanked, weighted, partly known and partly given."""
    rng = np.random.default_rng([seed, 2])
    ids = np.arange(SUBJECTS).repeat([1, 2, 3, *[VISITS] * (SUBJECTS - 3)])
    plan = {"id": ids, "time": rng.uniform(0.2, 2, ids.size).cumsum()}
    plan |= {"x": rng.normal(0.5, 1, ids.size), "arm": rng.choice(["a", "b"], ids.size)}
    rows = ch.simulate(given(recipe), panel(plan), seed=seed)

    def some(share):
        return rng.random(len(rows)) < share

    margins = {c: m for n in nodes(recipe) for c, m in getattr(n, "margins", {}).items()}
    for column, margin in margins.items():
        _censor(rows, column, margin, some)
    if rng.random() < 0.7:
        watched = {column for node in nodes(recipe) for column in getattr(node, "watched", ())}
        for column in dict.fromkeys([*recipe.emission.columns, *margins]):
            rows[column] = rows[column].mask(some(0.12 * (column not in watched)))
        for endpoint in recipe.endpoints:
            rows[endpoint.column] = rows[endpoint.column].mask(
                some(0.1) & (rows.state < recipe.n_states)
            )
    if rng.random() < 0.3:
        rows["w"] = rng.uniform(0.5, 1.5, SUBJECTS)[rows.id]
    if rng.random() < 0.3:
        rows["known"] = rows.state.where(some(0.15) & (rows.state < recipe.n_states))
    if rng.random() < 0.25:
        rows["given"] = (rows.groupby("id").cumcount() < rows.id % 3) & (
            rows.state < recipe.n_states
        )
    return rows.drop(columns="state")


def _censor(rows, column, margin, some):
    """On half of the rows, a value beyond a bound is known only as such."""
    is_text = margin.family == "Categorical"
    values = (
        rows[column].map({v: j for j, v in enumerate(laws.LEVELS)}) if is_text else rows[column]
    )
    is_watched, values = some(0.5), pd.to_numeric(values)
    low, high = values.quantile([0.3, 0.6], "lower")
    for side, flag in margin.wrappers.get("Censored", {}).items():
        bound, is_beyond = (high, values > high) if side == "right_flag" else (low, values <= low)
        rows[flag] = (is_beyond & is_watched).astype(int)
        rows[column] = rows[column].mask(
            rows[flag] == 1, laws.LEVELS[int(bound)] if is_text else bound
        )
