"""Models written in NumPy and SciPy, scored by summing over every path of states.

Each class mirrors a part of the library: `build` makes that part through the public interface, and
`log_density` scores one row in one state without it.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import integrate, special, stats

import copulahmm_jax as ch

FAMILIES = {
    "Normal": lambda loc, scale: stats.norm(loc, scale),
    "LogNormal": lambda loc, scale: stats.lognorm(scale, scale=np.exp(loc)),
    "Exponential": lambda rate: stats.expon(scale=1 / rate),
    "Gamma": lambda concentration, rate: stats.gamma(concentration, scale=1 / rate),
    "Bernoulli": lambda probs: stats.bernoulli(probs),
}
INTERVALS = {"nearest": (-0.5, 0.5), "up": (-1, 0), "down": (0, 1)}


def log(x):
    with np.errstate(divide="ignore"):
        return np.log(x)


def is_blank(row, column):
    return pd.isna(row.get(column))


def normal_mass(low, high):
    return (
        special.ndtr(-low) - special.ndtr(-high) if low > 0 else np.ptp(special.ndtr([low, high]))
    )


def box_mass(box, mean, covariance):
    """The probability of one or two intervals under a normal law."""
    scale = np.sqrt(np.diag(covariance))
    box = (np.array(box) - mean[:, None]) / scale[:, None]
    if len(box) == 1:
        return normal_mass(*box[0])
    rho = covariance[0, 1] / scale.prod()

    def integrand(z):
        given = normal_mass(*(box[1] - rho * z) / np.sqrt(1 - rho**2))
        return np.exp(-z * z / 2) / np.sqrt(2 * np.pi) * given

    return integrate.quad(integrand, *box[0].clip(-30, 30), epsabs=0, epsrel=1e-12, limit=200)[0]


class Margin:
    def __init__(self, family, step=None, how="nearest", **parameters):
        self.family, self.step, self.how, self.parameters = family, step, how, parameters
        self.is_discrete = step is not None or family == "Bernoulli"
        each = zip(*parameters.values(), strict=True)
        self.laws = [FAMILIES[family](**dict(zip(parameters, own, strict=True))) for own in each]

    def build(self):
        margin = getattr(ch, self.family)(**self.parameters)
        return margin if self.step is None else ch.Rounded(margin, self.step, self.how)

    def score(self, y, state):
        below, above = self.laws[state].cdf(y), self.laws[state].sf(y)
        return special.ndtri(below) if below < above else -special.ndtri(above)

    def interval(self, y, state):
        ends = (y - 1, y) if self.step is None else y + self.step * np.array(INTERVALS[self.how])
        return [self.score(end, state) for end in ends]

    def draw(self, rng, state):
        y = float(self.laws[state].rvs(random_state=rng))
        rounding = {"nearest": np.round, "up": np.ceil, "down": np.floor}[self.how]
        return y if self.step is None else self.step * rounding(y / self.step)


@dataclass
class Joint:
    margins: dict
    correlation: np.ndarray | None = None

    @property
    def columns(self):
        return [*self.margins]

    def build(self):
        copula = None if self.correlation is None else ch.GaussianCopula(self.correlation)
        return ch.Joint({name: margin.build() for name, margin in self.margins.items()}, copula)

    def draw(self, rng, state):
        return {name: margin.draw(rng, state) for name, margin in self.margins.items()}

    def log_density(self, row, state):
        total, points, boxes = 0.0, {}, {}
        for j, (name, margin) in enumerate(self.margins.items()):
            if is_blank(row, name):
                continue
            if margin.is_discrete:
                boxes[j] = margin.interval(row[name], state)
            else:
                total += margin.laws[state].logpdf(row[name])
                points[j] = margin.score(row[name], state)
        if self.correlation is None:
            return total + sum(log(normal_mass(*box)) for box in boxes.values())
        r, c, b = self.correlation[state], [*points], [*boxes]
        z, mean, covariance = np.array([*points.values()]), np.zeros(len(b)), r[np.ix_(b, b)]
        if points:
            total += stats.multivariate_normal.logpdf(z, cov=r[np.ix_(c, c)])
            total -= stats.norm.logpdf(z).sum()
            slope = r[np.ix_(b, c)] @ np.linalg.inv(r[np.ix_(c, c)])
            mean, covariance = slope @ z, covariance - slope @ r[np.ix_(c, b)]
        return total + (log(box_mass([*boxes.values()], mean, covariance)) if boxes else 0)


@dataclass
class MultivariateNormal:
    columns: list
    loc: np.ndarray
    covariance: np.ndarray

    def build(self):
        return ch.MultivariateNormal(self.columns, loc=self.loc, covariance=self.covariance)

    def draw(self, rng, state):
        y = rng.multivariate_normal(self.loc[state], self.covariance[state])
        return dict(zip(self.columns, y, strict=True))

    def log_density(self, row, state):
        seen = [j for j, name in enumerate(self.columns) if not is_blank(row, name)]
        if not seen:
            return 0.0
        y, covariance = [row[self.columns[j]] for j in seen], self.covariance[state]
        return stats.multivariate_normal.logpdf(y, self.loc[state, seen], covariance[seen][:, seen])


@dataclass
class Product:
    parts: list

    @property
    def columns(self):
        return [name for part in self.parts for name in part.columns]

    def build(self):
        return ch.Product(*(part.build() for part in self.parts))

    def draw(self, rng, state):
        return {k: v for part in self.parts for k, v in part.draw(rng, state).items()}

    def log_density(self, row, state):
        return sum(part.log_density(row, state) for part in self.parts)


@dataclass
class Gated:
    column: str
    branches: dict
    probs: np.ndarray

    @property
    def columns(self):
        return [self.column, *{c: 0 for branch in self.branches.values() for c in branch.columns}]

    def build(self):
        return ch.Gated(self.column, {k: v.build() for k, v in self.branches.items()}, self.probs)

    def draw(self, rng, state):
        level = [*self.branches][rng.choice(len(self.branches), p=self.probs[state])]
        return {self.column: level} | self.branches[level].draw(rng, state)

    def log_density(self, row, state):
        seen = {name for name in self.columns[1:] if not is_blank(row, name)}
        terms = [
            log(self.probs[state, b]) + branch.log_density(row, state)
            for b, (level, branch) in enumerate(self.branches.items())
            if (
                seen <= {*branch.columns}
                if is_blank(row, self.column)
                else row[self.column] == level
            )
        ]
        return np.logaddexp.reduce(terms)


@dataclass
class Endpoint:
    column: str
    after_visit: bool = False
    emission: Joint | None = None

    def build(self):
        return ch.Endpoint(self.column, self.after_visit, self.emission and self.emission.build())


@dataclass
class HMM:
    emission: object
    initial: np.ndarray
    matrix: np.ndarray
    endpoints: list = field(default_factory=list)

    def build(self):
        endpoints = [endpoint.build() for endpoint in self.endpoints]
        return ch.HMM(self.emission.build(), None, self.initial, self.matrix, endpoints)

    def log_evidence(self, row):
        """For each state: the row's log density on entering it, on being in it again, and
        whether the row's `after_visit` flags let it come next."""
        hidden, size = len(self.initial), len(self.matrix)
        entering, again, leaving = np.full(size, -np.inf), np.full(size, -np.inf), np.zeros(size)
        scored = [self.emission, *(e.emission for e in self.endpoints if e.emission)]
        seen = {name for part in scored for name in part.columns if not is_blank(row, name)}
        flagged = [e for e in self.endpoints if row[e.column] == 1]
        if all(e.after_visit for e in flagged) and seen <= {*self.emission.columns}:
            entering[:hidden] = [self.emission.log_density(row, k) for k in range(hidden)]
            again[:hidden] = entering[:hidden]
        for state, endpoint in enumerate(self.endpoints, hidden):
            flag, emission = row[endpoint.column], endpoint.emission
            if endpoint.after_visit:
                if flag in (0, 1):
                    leaving[(np.arange(size) == state) != flag] = -np.inf
            elif flag == 1 or (flag != 0 and not flagged):
                if seen <= set(emission.columns if emission else ()):
                    entering[state] = emission.log_density(row, 0) if emission else 0
                again[state] = -np.inf if seen or flagged else 0
        if not is_blank(row, "known"):
            entering[np.arange(size) != row["known"]] = -np.inf
            again[np.arange(size) != row["known"]] = -np.inf
        return entering, again, leaving

    def paths(self, evidence, with_last_flag=True):
        """Every path over these rows, and its log joint probability with them."""
        size, log_matrix = len(self.matrix), log(self.matrix)
        paths = np.array([*itertools.product(range(size), repeat=len(evidence))])
        log_joint = log(np.pad(self.initial, (0, len(self.endpoints))))[paths[:, 0]]
        log_joint = log_joint + evidence[0][0][paths[:, 0]]
        for t in range(1, len(evidence)):
            before, now, (entering, again, _) = paths[:, t - 1], paths[:, t], evidence[t]
            log_joint += log_matrix[before, now] + evidence[t - 1][2][now]
            log_joint += np.where(before == now, again[now], entering[now])
        if with_last_flag:
            log_joint += np.logaddexp.reduce(log_matrix + evidence[-1][2], 1)[paths[:, -1]]
        return paths, log_joint


@dataclass
class Answers:
    """In the table's row order, and by subject."""

    by_subject: dict
    by_row: np.ndarray
    smoothed: np.ndarray
    filtered: np.ndarray
    viterbi: np.ndarray
    first_counts: np.ndarray


def marginal(states, log_joint, size):
    return np.bincount(states, special.softmax(log_joint), size)


def solve(model, table):
    """Enumerate each subject of a table with `id` and `time`, and perhaps `w` and `known`."""
    n, size, table = len(table), len(model.matrix), table.reset_index(drop=True)
    smoothed, filtered = np.zeros((2, n, size))
    out = Answers({}, np.zeros(n), smoothed, filtered, np.zeros(n, int), np.zeros(size))
    for subject, rows in table.sort_values("time").groupby("id"):
        records = rows.to_dict("records")
        evidence, weight = [model.log_evidence(row) for row in records], records[0].get("w", 1)
        paths, log_joint = model.paths(evidence)
        out.by_subject[subject] = weight * special.logsumexp(log_joint)
        out.viterbi[rows.index] = paths[log_joint.argmax()]
        out.first_counts += weight * marginal(paths[:, 0], log_joint, size)
        earlier = 0
        for t, place in enumerate(rows.index):
            smoothed[place] = marginal(paths[:, t], log_joint, size)
            short, log_short = model.paths(evidence[: t + 1], with_last_flag=False)
            filtered[place] = marginal(short[:, t], log_short, size)
            so_far = special.logsumexp(model.paths(evidence[: t + 1])[1])
            out.by_row[place], earlier = weight * (so_far - earlier), so_far
    return out


def panel(table):
    optional = {role: c for role, c in [("weight", "w"), ("state", "known")] if c in table}
    return ch.Panel.from_frame(table, id="id", time="time", **optional)


def sequences(*values):
    """A panel of one column, `y`, with one subject for each argument."""
    y = np.concatenate(values).astype(float)[:, None]
    return ch.Panel.from_arrays(y, [len(own) for own in values], ["y"])


def model_m(loc=(0, 3), scale=(1, 1)):
    emission = ch.Joint({"y": ch.Normal(loc, scale)})
    return ch.HMM(emission, initial=[0.6, 0.4], transitions=[[0.7, 0.3], [0.2, 0.8]])
