"""Are one-year death risks calibrated for patients whom the fit has not seen?

    python benchmarks/prediction.py [continuous] [clock] [network]

Each study fits a simulated cohort from the default starts, and judges the fit on another cohort.
"""

import sys
import time

import equinox as eqx
import jax
import numpy as np
import pandas as pd

import copulahmm_jax as ch

LIMIT = 3.5
RATES = np.array([[0, 0.3, 0, 0.02], [0.1, 0, 0.3, 0.1], [0, 0, 0, 0.5], [0, 0, 0, 0]])


def panel(table: pd.DataFrame) -> ch.Panel:
    return ch.Panel.from_frame(table, id="id", time="time")


def visits(model: ch.HMM, n: int, seed: int) -> pd.DataFrame:
    """Ten visits, about half a year apart. The last is never before year 3."""
    rng, ids = np.random.default_rng(seed), np.arange(n).repeat(10)
    years = rng.gamma(4, 1 / 8, (n, 10)).cumsum(1)
    years -= years[:, :1]
    years[:, -1] = np.maximum(years[:, -1], 3)
    ages, sexes = rng.uniform(40, 90, n), rng.choice(["F", "M"], n)
    plan = {"id": ids, "time": years.ravel(), "age": ages[ids], "sex": sexes[ids]}
    return ch.simulate(model, panel(pd.DataFrame(plan)), seed=seed)


def calibrate(risks: pd.Series, has_died: pd.Series) -> None:
    table = pd.DataFrame({"risk": risks, "died": has_died[risks.index]})
    deciles = pd.qcut(table.risk.rank(method="first"), 10, labels=range(1, 11)).rename("decile")
    groups = table.groupby(deciles, observed=True)
    found = groups.mean().assign(patients=groups.size())
    found["z"] = (found.died - found.risk) / np.sqrt(found.risk * (1 - found.risk) / found.patients)
    print(found.round(3).to_string())
    worst = found.z.abs().max()
    print(f"Largest error: {worst:.2f} binomial standard errors (limit {LIMIT})")


def timed_forecast(fit: ch.Fit, past: ch.Panel, **options) -> pd.Series:
    for label in ("first", "warm"):
        began = time.process_time()
        found = ch.forecast(fit, past, **options)
        print(
            f"{label} forecast of {len(found):,} patients: {time.process_time() - began:.2f} CPU s"
        )
    return found.set_index("id").risk_died


def continuous() -> None:
    """From a landmark at two years, with age and sex on every rate."""
    slopes = {"age": 0.03 * (RATES > 0), "sex[T.M]": 0.4 * np.triu(RATES > 0)}
    rates = ch.ContinuousTime(ch.linear("age + sex", RATES * np.exp(-0.03 * 65), slopes))
    truth = ch.HMM(ch.Joint({"y": ch.Normal([0, 2, 4], 1)}), 3, [0.7, 0.2, 0.1], rates, "died")
    law = ch.ContinuousTime(allowed=RATES > 0, formula="age + sex")
    model = ch.HMM(ch.Joint({"y": ch.Normal()}), 3, transitions=law, endpoints="died")
    fit, test = ch.fit(model, panel(visits(truth, 5000, 0))), visits(truth, 5000, 1)
    death = test.time.where(test.died == 1).groupby(test.id).max().fillna(np.inf)
    past = panel(test).subset(death.index[death > 2]).until(2)
    calibrate(timed_forecast(fit, past, times=1, since=2), death <= 3)


def clock() -> None:
    """From the second discharge, in the heart failure model, where a death ends a stay."""
    truth = ch.datasets.heart_failure_model()
    block = ch.Joint({"gap": ch.Exponential(), "stay": ch.Exponential()}, ch.GaussianCopula())
    emission = ch.Gated("icu", {0: block, 1: block})
    death = ch.Endpoint("died", after_visit=True)
    model = ch.HMM(emission, 5, endpoints=[death], clock=["gap", "stay"])
    truth = ch.HMM(truth.emission, 5, truth.initial, truth.transitions, [death])
    fit = ch.fit(model, panel(ch.simulate(truth, [60] * 5000, seed=0)))
    test = ch.simulate(truth, [200] * 5000, seed=1)
    later = test[test.time > 1]
    by_patient = later.assign(days=later.gap + later.stay).groupby("id")
    has_died = (by_patient.died.max() == 1) & (by_patient.days.sum() <= 365)
    calibrate(timed_forecast(fit, panel(test).subset(has_died.index).until(1), times=365), has_died)


def network() -> None:
    """The hazard of death is U-shaped in age, which a straight line cannot follow."""
    rates = np.array([[0, 0.3, 0.04], [0, 0, 0.15], [0, 0, 0]])
    curve = ch.linear(
        "I(((age - 65) / 20) ** 2)", rates, {"I(((age - 65) / 20) ** 2)": (rates > 0) * [0, 0, 1.0]}
    )

    def build(rates: object, loc: object = None, scale: object = None) -> ch.HMM:
        law = ch.ContinuousTime(rates, allowed=[[0, 1, 1], [0, 0, 1], [0, 0, 0]])
        return ch.HMM(ch.Joint({"y": ch.Normal(loc, scale)}), 2, [1, 0], law, "died")

    truth = build(curve, [0, 2], 1)
    training, test = panel(visits(truth, 1500, 2)), visits(truth, 5000, 3)
    module = eqx.nn.MLP(1, 3, 4, 1, jax.nn.tanh, key=jax.random.key(0))
    models = {"truth": truth}
    for name, rates in {"linear": ch.linear("age"), "network": ch.network(module, ["age"])}.items():
        began = time.process_time()
        fit = ch.fit(build(rates), training)
        print(
            name,
            fit,
            f"{fit.passes} passes, {time.process_time() - began:.0f} CPU s",
            *fit.warnings,
        )
        models[name] = fit.model

    ages, terms = range(42, 90, 9), {}
    hazards = {
        name: [float(model.at(age=age).transitions.rates[1, 2]) for age in ages]
        for name, model in models.items()
    }
    print(pd.DataFrame(hazards, pd.Index(ages, name="age")).round(3).to_string())
    for name, model in models.items():
        terms[name] = np.asarray(ch.log_likelihood(model, panel(test), per="subject"))
    for name in ("network", "truth"):
        gains = terms[name] - terms["linear"]
        error = gains.std() * np.sqrt(len(gains))
        print(f"Held-out log-likelihood, {name} less linear: {gains.sum():.1f} (error {error:.1f})")


if __name__ == "__main__":
    studies = {study.__name__: study for study in (continuous, clock, network)}
    for name in sys.argv[1:] or studies:
        print(f"\n{name}: {studies[name].__doc__}")
        studies[name]()
