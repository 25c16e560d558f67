"""Any random model with latent classes, a random effect or a lag, against sums over its paths."""

import dataclasses

import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy import special

import copulahmm_jax as ch
from tests.combinations import checks, generator
from tests.combinations.written import SHIFTS, Written, mapped, nodes

SUBJECTS = 4
NODES = np.arange(-5.6, 5.7, 0.56)


def _mixed(recipes, log_weights, rows):
    """One subject's log-likelihood under a mixture, with its weight and given its given rows."""
    records = rows.drop(columns=["given", "w"], errors="ignore").to_dict("records")

    def up_to(n):
        terms = [recipe.log_likelihood(records[:n]) for recipe in recipes] if n else 0
        return special.logsumexp(log_weights + terms)

    n_given = rows["given"].sum() if "given" in rows else 0
    return (rows["w"].iloc[0] if "w" in rows else 1) * (up_to(len(rows)) - up_to(n_given))


def _check(case, model, recipes, log_weights, table, expected_table, tolerance):
    """The likelihood is the mixture's, and the gradient, EM, a batch, draws and files agree."""
    panel = generator.panel(table)
    data = ch.prepare(model, panel)
    subjects = [rows for _, rows in expected_table.groupby("id")][:SUBJECTS]
    found = np.asarray(ch.log_likelihood(model, data, per="subject"))
    tolerance += checks._tolerance(case.recipe(0))
    expected = [_mixed(recipes, log_weights, rows) for rows in subjects]
    assert_allclose(found[: len(subjects)], expected, rtol=0, atol=tolerance)

    model, rng = ch.initialize(model, data, jax.random.key(0)), np.random.default_rng(0)
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), model)
    value, gradient = data.objective.value_and_grad(model)
    ahead, behind = (
        ch.e_step(jax.tree.map(lambda x, d, h=h: np.asarray(x) + h * d, model, direction), data)[1]
        for h in (1e-5, -1e-5)
    )
    slope = checks._flat(gradient) @ checks._flat(direction)
    assert_allclose([value, slope], [found.sum(), (ahead - behind) / 2e-5], 1e-5, 1e-2)
    assert ch.e_step(ch.m_step(model, ch.e_step(model, data)[0], data), data)[1] > value - 1e-4
    assert_allclose(ch.log_likelihood(model, ch.Batch.from_panel(model, panel)), value, 0, 1e-3)
    assert_allclose(np.asarray(ch.filtered(model, data)).sum(1), 1, atol=1e-9)
    design = generator.panel(table.filter(["id", "time", "x", "arm"]))
    assert len(ch.simulate(model, design, seed=0))
    checks._check_saved(model)


def _first_subjects(case):
    return case.table[case.table.id < 24]


def in_classes(case, draw):
    first = case.recipe(draw)
    recipes = [first, dataclasses.replace(case.recipe(draw + 1), endpoints=first.endpoints)]
    parts, table = ("initial", "transitions", "emission"), _first_subjects(case)
    model = ch.LatentClasses([*map(generator.given, recipes)], 2, parts, probs=[0.3, 0.7])
    _check(case, model, recipes, np.log([0.3, 0.7]), table, table, 1e-8)


def _open_entries(written):
    """The entries that a random effect can shift. Odds are against staying, or the first level."""
    value = written.value
    if written.range == "correlation":
        return np.broadcast_to(np.tri(value.shape[-1], k=-1, dtype=bool), value.shape)
    is_open = (value != 0) & (value.ndim < 3 or written.range != "real")
    if written.range in ("simplex", "stochastic"):
        stays = is_open & np.eye(*value.shape, dtype=bool) & (written.range == "stochastic")
        is_open &= ~np.where(stays.any(1, keepdims=True), stays, is_open.cumsum(1) == 1)
    return is_open


def with_a_random_effect(case, draw):
    recipe, rng = case.recipe(draw), np.random.default_rng([case.structure, 3])
    parts = [recipe.emission, recipe.endpoints, [recipe.moves] * (recipe.initial != "stationary")]
    slopes = [id(s) for n in nodes(parts) if isinstance(n, Written) for s in n.slopes.values()]
    options = [n for n in nodes(parts) if isinstance(n, Written) and id(n) not in slopes]
    options = [written for written in options if _open_entries(written).any()]
    chosen = options[rng.integers(len(options))]
    scale = np.zeros(chosen.value.shape)
    scale.flat[rng.choice(np.flatnonzero(_open_entries(chosen)))] = 0.3

    def changed(**fields):
        return mapped(lambda w: dataclasses.replace(w, **fields) if w is chosen else w, recipe)

    recipes = [changed(value=SHIFTS[chosen.range](chosen.value, z * scale)) for z in NODES]
    model, table = generator.given(changed(random=scale)), _first_subjects(case)
    _check(case, model, recipes, special.log_softmax(-(NODES**2) / 2), table, table, 1e-4)


def with_a_lag(case, draw):
    """Each subject gains a leading row, and `x` moves up so that `lag(x)` is what `x` was."""
    recipe, table = case.recipe(draw), _first_subjects(case).drop(columns="given", errors="ignore")
    if "x" not in case.model(draw).covariates:
        return
    leading = case.table.groupby("id").head(1).loc[lambda rows: rows.id.isin(table.id)]
    flags = dict.fromkeys((endpoint.column for endpoint in recipe.endpoints), 0)
    leading = leading[table.columns].assign(time=leading.time - 0.1, **flags)
    longer = leading.merge(table, "outer").sort_values(["id", "time"])
    longer["x"] = longer.groupby("id")["x"].shift(-1).fillna(0)

    def lagged(written):
        slopes = {"lag(x)" if term == "x" else term: s for term, s in written.slopes.items()}
        return dataclasses.replace(written, slopes=slopes)

    _check(
        case, generator.given(mapped(lagged, recipe)), [recipe], np.zeros(1), longer, table, 1e-8
    )


CHECKS = [in_classes, with_a_random_effect, with_a_lag]
