"""Whether BIC finds the true copula, and the size and power of `goodness_of_fit`.

python benchmarks/copula_choice.py bic | size | power [data sets]
"""

import sys
import time
from collections import Counter

import copulahmm_jax as ch

# Each family's parameters at a Kendall's tau of 1/2.
FAMILIES = {
    "Gaussian": (ch.GaussianCopula, {"correlation": [0.5**0.5] * 2}),
    "t": (ch.StudentTCopula, {"correlation": [0.5**0.5] * 2, "df": 4.0}),
    "Clayton": (ch.ClaytonCopula, {"theta": 2.0}),
    "Gumbel": (ch.GumbelCopula, {"theta": 2.0}),
    "Frank": (ch.FrankCopula, {"theta": 5.7363}),
}


def simulated(name: str, n_rows: int, seed: int) -> ch.Panel:
    family, values = FAMILIES[name]
    margins = {"x": ch.Normal([0, 3], [1, 1]), "y": ch.LogNormal([0, 1.5], [0.5, 0.7])}
    truth = ch.HMM(ch.Joint(margins, family(**values)), 2, [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]])
    table = ch.simulate(truth, [10] * (n_rows // 10), seed=seed)
    return ch.Panel.from_frame(table, id="id", time="time")


def candidate(name: str) -> ch.HMM:
    return ch.HMM(ch.Joint({"x": ch.Normal(), "y": ch.LogNormal()}, FAMILIES[name][0]()), 2)


def bic(n_sets: int = 10) -> None:
    candidates = {name: candidate(name) for name in FAMILIES}
    for number, truth in enumerate(FAMILIES):
        chosen, leads = Counter(), []
        for seed in range(n_sets):
            data = simulated(truth, 5000, 1000 * number + seed)
            fits = ch.select(candidates, data, restarts=2).fits
            assert all(fit.converged for fit in fits.values())
            scores = {name: fit.bic for name, fit in fits.items()}
            chosen[min(scores, key=scores.__getitem__)] += 1
            own = scores.pop(truth)
            leads.append(min(scores.values()) - own)
        print(f"{truth}: BIC chose {dict(chosen)}; least lead {min(leads):.1f}", flush=True)


def is_rejected(fit: ch.Fit, seed: int, stages: tuple[int, ...], failures: Counter) -> bool:
    """Whether p ≤ 0.05 with 99 replicates, which five at least as large already rule out.

    A seed's first replicates are the same however many follow, so stopping there changes nothing.
    """
    for replicates in stages:
        test = ch.goodness_of_fit(fit, replicates, seed=seed)
        if (test.replicates >= test.statistic).sum() >= 5:
            break
    failures.update(test.failures)
    return test.pvalue <= 0.05


def rejections(truth: str, n_sets: int = 100) -> None:
    """Of a Gaussian copula, on 300 rows."""
    stages = (10, 30, 99) if truth == "Gaussian" else (99,)
    count, failures = 0, Counter()
    for number in range(1, n_sets + 1):
        fit = ch.fit(candidate("Gaussian"), simulated(truth, 300, number - 1), restarts=2)
        count += is_rejected(fit, 99 + number, stages, failures)
        if number % 10 == 0 or number == n_sets:
            print(f"{truth}: {count} of {number} rejected; failed {dict(failures)}", flush=True)


if __name__ == "__main__":
    study, count = sys.argv[1], [*map(int, sys.argv[2:])]
    if study == "bic":
        bic(*count)
    else:
        rejections({"size": "Gaussian", "power": "Clayton"}[study], *count)
    print(f"{time.process_time():.0f} CPU seconds")
