"""Small random models, each with one awkward table. A name fixes the structure and the table, so
that its seeds share compiled code."""

import functools

import numpy as np
import pandas as pd

from tests import oracle
from tests.oracle import HMM, Endpoint, Gated, Joint, Product

LENGTHS = [1, 4, 2, 3, 4, 1, 3, 4, 2, 3, 4, 3]
RANGES = {
    "Normal": {"loc": (-1, 1), "scale": (0.8, 1.5)},
    "LogNormal": {"loc": (0, 1), "scale": (0.6, 1.2)},
    "Exponential": {"rate": (0.3, 0.9)},
    "Gamma": {"concentration": (0.8, 3), "rate": (0.4, 1)},
    "Bernoulli": {"probs": (0.2, 0.8)},
}


def margin(rng, family, states=2, **rounding):
    values = {name: rng.uniform(*ends, states) for name, ends in RANGES[family].items()}
    return oracle.Margin(family, **rounding, **values)


def probs(rng, mask):
    values = rng.uniform(0.1, 1, np.shape(mask)) * mask
    return values / values.sum(-1, keepdims=True)


def covariance(rng, d, states=2):
    root = rng.normal(size=(states, d, d))
    return (root @ root.mT + np.eye(d)) / d


def correlation(rng, d, states=2):
    matrix = covariance(rng, d, states)
    scale = np.sqrt(np.diagonal(matrix, axis1=1, axis2=2))
    return matrix / scale[:, None] / scale[:, :, None]


def two_states(rng, emission, *endpoints):
    size = 2 + len(endpoints)
    matrix = np.vstack([probs(rng, np.ones((2, size))), np.eye(size)[2:]])
    return HMM(emission, probs(rng, [1, 1]), matrix, [*endpoints])


def independent(rng):
    families = {"z": "Normal", "g": "Gamma", "b": "Bernoulli", "e": "Exponential"}
    emission = Joint({name: margin(rng, family, 3) for name, family in families.items()})
    return HMM(emission, probs(rng, [1, 0, 1]), probs(rng, [[0, 1, 1], [1, 1, 1], [0, 1, 1]]))


def nested(rng):
    pair = oracle.MultivariateNormal(["v", "u"], rng.normal(size=(2, 2)), covariance(rng, 2))
    only_u = Joint({"u": margin(rng, "Normal")})
    inner = Gated("icu", {1: pair, 0: only_u}, probs(rng, np.ones((2, 2))))
    branches = {"ward": inner, "clinic": Joint({"u": margin(rng, "Normal")})}
    outer = Gated("place", branches, probs(rng, [[1, 1], [1, 0]]))
    return two_states(rng, Product([Joint({"a": margin(rng, "LogNormal")}), outer]))


def continuous_copula(rng):
    families = {"y": "LogNormal", "x": "Exponential", "z": "Normal"}
    margins = {name: margin(rng, family) for name, family in families.items()}
    return two_states(rng, Joint(margins, correlation(rng, 3)))


def one_interval(rng):
    margins = {"y": margin(rng, "Normal", step=0.5, how="down"), "x": margin(rng, "Gamma")}
    return two_states(rng, Joint(margins, correlation(rng, 2)))


def two_intervals_and_points(rng):
    margins = {
        "z": margin(rng, "Normal"),
        "b": margin(rng, "Bernoulli"),
        "x": margin(rng, "Exponential"),
        "r": margin(rng, "LogNormal", step=1, how="up"),
    }
    return two_states(rng, Joint(margins, correlation(rng, 4)))


def whole_days(rng):
    margins = {name: margin(rng, "Exponential", step=1) for name in ("stay", "gap")}
    return two_states(rng, Joint(margins, correlation(rng, 2)), Endpoint("died"))


def visit(rng):
    return Joint({"gap": margin(rng, "Exponential"), "z": margin(rng, "Normal")})


def scored_entry(rng):
    entry = Joint({"gap": margin(rng, "Exponential", 1)})
    return two_states(rng, visit(rng), Endpoint("died", emission=entry))


def after_visit(rng):
    return two_states(rng, visit(rng), Endpoint("died", after_visit=True))


def several_endpoints(rng):
    entry = Joint({"gap": margin(rng, "Exponential", 1), "cause": margin(rng, "Bernoulli", 1)})
    endpoints = [Endpoint("left"), Endpoint("died", True), Endpoint("moved", emission=entry)]
    model = two_states(rng, visit(rng), *endpoints, Endpoint("cured", True))
    model.matrix[0] = probs(rng, [1, 1, 1, 0, 1, 1])
    return model


MAKERS = {
    maker.__name__: maker
    for maker in [
        independent,
        nested,
        continuous_copula,
        one_interval,
        two_intervals_and_points,
        whole_days,
        scored_entry,
        after_visit,
        several_endpoints,
    ]
}


def model(name, seed=0):
    return MAKERS[name](np.random.default_rng(seed))


def ending(rng, truth, kind):
    """The cells that close a subject: each endpoint flagged, then blank, and then none."""
    endpoint, rest = truth.endpoints[kind // 2], {e.column: 0 for e in truth.endpoints}
    if endpoint.after_visit:
        return truth.emission.draw(rng, 0) | rest | {endpoint.column: [1, np.nan][kind % 2]}
    cells = endpoint.emission.draw(rng, 0) if endpoint.emission else {}
    if kind % 2:
        return {k: v for k, v in cells.items() if k in truth.emission.columns}
    return cells | rest | {endpoint.column: 1}


@functools.cache
def table(name):
    """Shuffled ragged subjects with weights, a quarter of the cells blank, and one blank row."""
    rng, truth, rows = np.random.default_rng(99), model(name), []
    flags = {e.column: 0 for e in truth.endpoints}
    kinds = iter([*range(2 * len(flags))] * (4 // max(len(flags), 1)))
    for subject, length in enumerate(LENGTHS):
        keys = {"id": f"p{(5 * subject) % 12}", "w": rng.uniform(0.5, 2)}
        for t in range(length):
            cells = truth.emission.draw(rng, 0)
            cells = {
                k: v for k, v in cells.items() if rng.random() > 0.25 and (subject, t) != (1, 1)
            }
            # Where the row's values show that the subject was alive, the flags need not.
            cells |= {} if {"z", "stay"} & {*cells} and rng.random() < 0.3 else flags
            if 0 < t == length - 1 and (kind := next(kinds, None)) is not None:
                cells = ending(rng, truth, kind)
            if name in ("independent", "after_visit") and t == 1 and subject % 2:
                cells["known"] = 1
            rows.append(keys | {"time": 1.5 * t} | cells)
    return pd.DataFrame(rows).sample(frac=1, random_state=0).reset_index(drop=True)
