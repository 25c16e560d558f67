"""The rest of the parts in SciPy and mpmath, in the manner of `tests.oracle`."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import integrate, linalg, special, stats

import copulahmm_jax as ch
from tests import oracle
from tests.combinations.written import mapped
from tests.copulas import oracles
from tests.oracle import is_blank, log

LEVELS = ["low", "mid", "high"]
# Each family's law in SciPy, and that law's arguments.
FAMILIES = {
    "Normal": lambda loc, scale: (stats.norm, (loc, scale)),
    "StudentT": lambda df, loc, scale: (stats.t, (df, loc, scale)),
    "Gumbel": lambda loc, scale: (stats.gumbel_r, (loc, scale)),
    "LogNormal": lambda loc, scale: (stats.lognorm, (scale, 0, np.exp(loc))),
    "Exponential": lambda rate: (stats.expon, (0, 1 / rate)),
    "Gamma": lambda concentration, rate: (stats.gamma, (concentration, 0, 1 / rate)),
    "Weibull": lambda concentration, scale: (stats.weibull_min, (concentration, 0, scale)),
    "Beta": lambda concentration1, concentration0: (stats.beta, (concentration1, concentration0)),
    "Poisson": lambda rate: (stats.poisson, (rate,)),
    "NegativeBinomial": lambda mean, concentration: (
        stats.nbinom,
        (concentration, concentration / (concentration + mean)),
    ),
    "Bernoulli": lambda probs: (stats.bernoulli, (probs,)),
    "Categorical": lambda probs: (_Levels, (probs,)),
}
DISCRETE = {"Poisson", "NegativeBinomial", "Bernoulli", "Categorical"}


class _Levels:
    cdf = staticmethod(lambda y, probs: probs[: int(y) + 1].sum())
    sf = staticmethod(lambda y, probs: probs[int(y) + 1 :].sum())


@dataclass
class Margin:
    """`wrappers` maps their names to their arguments, from the innermost out."""

    family: str
    parameters: dict
    wrappers: dict

    def build(self):
        if self.family == "Gumbel":
            margin = ch.FromTFP("Gumbel", **self.parameters)
        else:
            levels = {"levels": LEVELS} if self.family == "Categorical" else {}
            margin = getattr(ch, self.family)(**self.parameters, **levels)
        for name, arguments in self.wrappers.items():
            margin = getattr(ch, name)(margin, **arguments)
        return margin

    def cell(self, row, column, state):
        """The cell's log likelihood alone, and the logits of its ranks, equal for a point."""
        law, own = FAMILIES[self.family](**{k: v[state] for k, v in self.parameters.items()})
        y = LEVELS.index(row[column]) if self.family == "Categorical" else row[column]
        inflation = self.wrappers.get("ZeroInflated")
        extra = inflation["probs"][state] if inflation else 0
        low, high = y - (self.family in DISCRETE), y
        if rounding := self.wrappers.get("Rounded"):
            low, high = y + rounding["step"] * np.array(oracle.INTERVALS[rounding["how"]])

        def logit(end, holds_zero):
            below = (1 - extra) * law.cdf(end, *own) + extra * holds_zero
            return log(below) - log((1 - extra) * law.sf(end, *own) + extra * (not holds_zero))

        lower, upper = logit(low, y > 0), logit(high, y >= 0)
        flags = self.wrappers.get("Censored", {})
        if row.get(flags.get("right_flag")) == 1:
            lower, upper = upper, np.inf
        elif row.get(flags.get("left_flag")) == 1:
            lower = -np.inf
        elif low == high and not (extra and y == 0):
            return np.log1p(-extra) + law.logpdf(y, *own), (upper, upper)
        ends = np.array([lower, upper])
        return log(np.ptp(special.expit(-ends if lower > 0 else ends))), (lower, upper)


@dataclass
class Copula:
    family: str
    parameters: dict
    flip: list

    def build(self):
        copula = getattr(ch, f"{self.family}Copula")(**self.parameters)
        return ch.Rotated(copula, self.flip) if any(self.flip) else copula

    def log_chance(self, cells, state):
        """The density of the points' ranks, times the probability of the others' box."""
        own = {name: value[state] for name, value in self.parameters.items()}
        cells = [
            (-b, -a) if flip else (a, b) for (a, b), flip in zip(cells, self.flip, strict=True)
        ]
        if "theta" in own:
            return oracles.from_cdf(getattr(oracles, self.family.lower()), cells, own["theta"])
        return _elliptical(np.array(cells), **own)


def _elliptical(cells, correlation, df=np.inf):
    ends = -np.sign(cells) * stats.t.ppf(special.expit(-abs(cells)), df)
    is_point = cells[:, 0] == cells[:, 1]
    c, b = np.flatnonzero(is_point), np.flatnonzero(~is_point & np.isfinite(cells).any(1))
    total, z = 0.0, ends[c, 0]
    inverse = np.linalg.inv(correlation[np.ix_(c, c)])
    if c.size:
        total = stats.multivariate_t.logpdf(z, shape=correlation[np.ix_(c, c)], df=df)
        total -= stats.t.logpdf(z, df).sum()
    slope = correlation[np.ix_(b, c)] @ inverse
    shape = correlation[np.ix_(b, b)] - slope @ correlation[np.ix_(c, b)]
    shape *= _widening(z @ inverse @ z, len(c), df)
    return float(np.squeeze(total)) + log(
        _box_mass(ends[b] - (slope @ z)[:, None], shape, df + len(c))
    )


def _widening(distance, n_points, df):
    """How much a t law's squared scale grows, given points at this squared distance."""
    return (1 + distance / df) / (1 + n_points / df)


def _box_mass(box, shape, df):
    """Under a centred t law, by integrating over one side after another."""
    if not len(box):
        return 1.0
    scale = np.sqrt(shape[0, 0])
    sign = -1 if box[0, 0] > 0 else 1  # The lower tail keeps its digits.
    low, high = np.sort(special.stdtr(df, sign * box[0] / scale))
    if len(box) == 1:
        return high - low
    slope = shape[1:, 0] / scale
    rest, tolerance = shape[1:, 1:] - np.outer(slope, slope), 1e-10 if len(box) == 2 else 1e-3

    def given(u):
        z = sign * special.stdtrit(df, u)
        return _box_mass(box[1:] - slope[:, None] * z, rest * _widening(z * z, 1, df), df + 1)

    return integrate.quad(given, low, high, epsabs=0, epsrel=tolerance, limit=200)[0]


@dataclass
class Joint:
    margins: dict
    copula: Copula | None = None

    @property
    def columns(self):
        return [*self.margins]

    def build(self):
        margins = {name: margin.build() for name, margin in self.margins.items()}
        return ch.Joint(margins, self.copula and self.copula.build())

    def log_density(self, row, state):
        cells = [
            (0.0, oracles.MISSING) if is_blank(row, name) else margin.cell(row, name, state)
            for name, margin in self.margins.items()
        ]
        alone = sum(own for own, _ in cells)
        if self.copula is None or alone == -np.inf:
            return alone
        points = sum(own for own, (lower, upper) in cells if lower == upper)
        return points + self.copula.log_chance([ends for _, ends in cells], state)


@dataclass
class MultivariateNormal(oracle.MultivariateNormal):
    structure: str
    bands: int | None

    def build(self):
        return ch.MultivariateNormal(
            self.columns, self.structure, self.bands, self.loc, self.covariance
        )


@dataclass
class Missingness:
    watched: list
    by: str
    time: str
    probs: np.ndarray
    slope: np.ndarray | None
    columns = ()

    def build(self):
        return ch.Missingness(self.watched, self.by, self.time, self.probs, self.slope)

    def log_density(self, row, state):
        probs = self.probs[state]
        if self.time == "visit":
            probs = probs[..., row["visit"]]
        elif self.time == "linear":
            probs = special.ndtr(special.ndtri(probs) + self.slope[state] * row["elapsed"])
        return log(np.where([is_blank(row, c) for c in self.watched], probs, 1 - probs)).sum()


@dataclass
class HMM:
    """`moves` holds a step's probabilities or, if the chain `is_timed`, its rates."""

    emission: object
    n_states: int
    initial: object
    moves: object
    is_timed: bool
    endpoints: list

    def build(self):
        law = (ch.ContinuousTime if self.is_timed else ch.Transitions)(self.moves)
        endpoints = [endpoint.build() for endpoint in self.endpoints]
        return ch.HMM(self.emission.build(), self.n_states, self.initial, law, endpoints)

    def log_likelihood(self, rows):
        """Of one subject's rows in order, given those marked so, by summing over all paths."""
        rows = [
            row | {"visit": visit, "elapsed": row["time"] - rows[0]["time"]}
            for visit, row in enumerate(rows)
        ]
        each = [mapped(lambda written, row=row: written.at(row), self) for row in rows]
        evidence = [
            oracle.HMM(m.emission, np.ones(m.n_states), m.moves, m.endpoints).log_evidence(row)
            for m, row in zip(each, rows, strict=True)
        ]

        def up_to(n):
            paths = np.array([*itertools.product(range(len(each[0].moves)), repeat=n)])
            total = (log(each[0].first_law()) + evidence[0][0])[paths[:, 0]]
            for t in range(1, n):
                before, now, (entering, again, _) = paths[:, t - 1], paths[:, t], evidence[t]
                total += log(each[t - 1].step(rows[t - 1], rows[t]))[before, now]
                total += evidence[t - 1][2][now] + np.where(
                    before == now, again[now], entering[now]
                )
            ending = each[n - 1].log_ending(rows[n - 1], evidence[n - 1][2])
            return special.logsumexp(total + ending[paths[:, -1]])

        n_given = sum(row.get("given", 0) for row in rows)
        return rows[0].get("w", 1) * (up_to(len(rows)) - (up_to(n_given) if n_given else 0))

    @property
    def generator(self):
        return self.moves - np.diag(self.moves.sum(1))

    def first_law(self):
        if isinstance(self.initial, str):
            (law,) = linalg.null_space(self.generator.T).T
            return abs(law / law.sum())
        return np.pad(self.initial, (0, len(self.endpoints)))

    def step(self, left, entered):
        if not self.is_timed:
            return self.moves
        passed = linalg.expm(self.generator * (entered["time"] - left["time"])).clip(0)
        is_entry = [entered[e.column] == 1 and not e.after_visit for e in self.endpoints]
        return np.where([False] * self.n_states + is_entry, passed @ self.moves, passed)

    def log_ending(self, row, leaving):
        """What the last row's `after_visit` flags add, in each state."""
        is_entry = any(row[e.column] == 1 and not e.after_visit for e in self.endpoints)
        is_flagged = any(row[e.column] == 1 for e in self.endpoints)
        if is_entry or (self.is_timed and not is_flagged):
            return np.zeros(len(self.moves))
        return np.logaddexp.reduce(log(self.moves) + leaving, 1)
