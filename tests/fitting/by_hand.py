"""Two solvers for the copula paper's model, in NumPy and SciPy alone."""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from tests.oracle import log


class Values(NamedTuple):
    initial: np.ndarray
    matrix: np.ndarray
    gate: np.ndarray  # [states, branches]
    rates: np.ndarray  # [states, branches, columns]
    rho: np.ndarray | None  # [states, branches]


def read(model):
    branches = model.emission.branches.values()
    rates = np.array([[m.rate for m in b.margins.values()] for b in branches]).transpose(2, 0, 1)
    rho = [b.copula.correlation[:, 0, 1] for b in branches if b.copula is not None]
    chain = (model.initial.probs, model.transitions.matrix, model.emission.probs)
    return Values(*map(np.asarray, chain), rates, np.array(rho).T if rho else None)


def scores(rates, x):
    return -special.ndtri_exp(-rates * x)


def log_density(values, icu, x):
    """[subjects, visits, states], from a gate [subjects, visits] and its two columns."""
    rates = values.rates.swapaxes(0, 1)[icu]
    total = log(values.gate.T[icu]) + stats.expon.logpdf(x[:, :, None], scale=1 / rates).sum(-1)
    if values.rho is None:
        return total
    rho, (u, v) = values.rho.T[icu], np.moveaxis(scores(rates, x[:, :, None]), -1, 0)
    return total + stats.norm.logpdf(v, rho * u, np.sqrt(1 - rho**2)) - stats.norm.logpdf(v)


def posterior(values, density):
    """The log-likelihood, each row's state probabilities and the expected moves."""
    moves, forward, backward = log(values.matrix), density.copy(), np.zeros_like(density)
    forward[:, 0] += log(values.initial)
    for t in range(1, density.shape[1]):
        forward[:, t] += special.logsumexp(forward[:, t - 1, :, None] + moves, 1)
        ahead = density[:, -t] + backward[:, -t]
        backward[:, -t - 1] = special.logsumexp(moves + ahead[:, None], 2)
    total = special.logsumexp(forward[:, -1], 1)[:, None, None]
    pairs = forward[:, :-1, :, None] + moves + (density + backward - total)[:, 1:, None]
    return total.sum(), np.exp(forward + backward - total), np.exp(pairs).sum((0, 1))


def best_paths(values, density):
    """The same for the Viterbi paths."""
    best, sources = log(values.initial) + density[:, 0], []
    for t in range(1, density.shape[1]):
        options = best[:, :, None] + log(values.matrix)
        best, sources = options.max(1) + density[:, t], [options.argmax(1), *sources]
    path = [best.argmax(1)]
    for source in sources:
        path.insert(0, source[np.arange(len(source)), path[0]])
    weights = np.eye(len(values.initial))[np.stack(path, 1)]
    return best.max(1).sum(), weights, np.einsum("nti,ntj->ij", weights[:, :-1], weights[:, 1:])


def best_correlation(w, z):
    n, ((s11, s12), (_, s22)) = w.sum(), (w * z.T) @ z
    roots = np.roots([n, -s12, s11 + s22 - n, -s12])
    (rho,) = roots.real[(abs(roots.imag) < 1e-12) & (roots.real * s12 > 0)]
    return rho


def step(values, icu, x, weigh):
    """Weighted rates, then each correlation given the new rates; and the old objective."""
    objective, weights, moves = weigh(values, log_density(values, icu, x))
    w = np.einsum("ntk,ntb->kbnt", weights, np.eye(2)[icu]).reshape(-1, 2, icu.size)
    rows, x = w.sum(-1), x.reshape(-1, 2)
    rates, rho = rows[..., None] / (w @ x), None
    if values.rho is not None:
        rho = [best_correlation(w[i], scores(rates[i], x)) for i in np.ndindex(rows.shape)]
        rho = np.reshape(rho, rows.shape)
    shares = (n / n.sum(-1, keepdims=True) for n in (weights[:, 0].sum(0), moves, rows))
    return Values(*shares, rates, rho), objective
