"""The eight covariance structures against a NumPy objective and a general optimiser."""

import jax
import numpy as np
import pytest
from scipy import optimize, stats

import copulahmm_jax as ch
from copulahmm_jax.parameters.part import parameters_of
from copulahmm_jax.parameters.term import AbstractTerm

COUNTS = {"EEI": 27, "EVI": 29, "EEA": 30, "EVA": 38, "VEI": 39, "VVI": 41, "VEA": 42, "VVA": 50}
COLUMNS = ["x0", "x1", "x2", "x3"]
K, P = 3, 4


def draw(missing, seed=0):
    rng = np.random.default_rng(seed)
    roots = np.eye(P) + 0.3 * rng.normal(size=(K, P, P))
    states = rng.integers(K, size=240)
    x = 2.0 * states[:, None] + np.einsum("nij,nj->ni", roots[states], rng.normal(size=(240, P)))
    return np.where(rng.random(x.shape) < missing, np.nan, x)


def expected_moments(x, weights, loc, covariance):
    """Each state's weight, mean and centred scatter, with missing cells completed row by row."""
    moments = []
    for w, mean, sigma in zip(weights.T, loc, covariance, strict=True):
        w = w * ~np.isnan(x).all(1)
        filled, extra = x.copy(), np.zeros((P, P))
        for row, weight in zip(filled, w, strict=True):
            m = np.isnan(row)
            slopes = np.linalg.solve(sigma[~m][:, ~m], sigma[~m][:, m]).T
            row[m] = mean[m] + slopes @ (row[~m] - mean[~m])
            extra[np.ix_(m, m)] += weight * (sigma[m][:, m] - slopes @ sigma[~m][:, m])
        centre = w @ filled / w.sum()
        moments.append((w.sum(), centre, (w * (filled - centre).T) @ (filled - centre) + extra))
    return map(np.array, zip(*moments, strict=True))


def objective(t, d, n, scatter):
    errors = np.einsum("kri,kij,krj->kr", t, scatter, t)
    return -(n[:, None] * np.log(d) + errors / d).sum() / 2


def best_by_bfgs(structure, bands, n, scatter):
    free = np.tri(P, k=-1, dtype=bool) & ~np.tri(
        P, k=-(P if bands is None else bands) - 1, dtype=bool
    )
    t_shape = (K if structure[0] == "V" else 1, free.sum())
    d_shape = (K if structure[1] == "V" else 1, P if structure[2] == "A" else 1)

    def loss(vector):
        t = np.tile(np.eye(P), (K, 1, 1))
        t[:, free] = vector[: np.prod(t_shape)].reshape(t_shape)
        d = np.broadcast_to(np.exp(vector[np.prod(t_shape) :]).reshape(d_shape), (K, P))
        return -objective(t, d, n, scatter)

    start = np.zeros(np.prod(t_shape) + np.prod(d_shape))
    return -optimize.minimize(loss, start, jac="3-point", options={"gtol": 1e-6}).fun


@pytest.mark.parametrize("bands", [None, 1])
@pytest.mark.parametrize("structure", COUNTS)
def test_m_step_is_the_maximum_and_em_never_falls(structure, bands):
    vva = ch.HMM(ch.MultivariateNormal(COLUMNS), K)
    blank = ch.HMM(ch.MultivariateNormal(COLUMNS, structure, bands), K)
    model = ch.HMM(
        ch.MultivariateNormal(
            COLUMNS, structure, bands, 2.0 * np.arange(K)[:, None] * np.ones(P), np.eye(P)
        ),
        initial=np.full(K, 1 / K),
        transitions=np.full((K, K), 1 / K),
    )
    assert model.n_parameters == blank.n_parameters
    for missing in (0, 0.25):
        x = draw(missing)
        data = ch.prepare(vva, ch.Panel.from_arrays(x, [6] * 40))
        current, history = model, []
        for _ in range(15):
            previous = current
            current, log_likelihood = ch.em_step(current, data)
            history.append(float(log_likelihood))
        assert np.diff(history).min() > -1e-9

        loc, covariance = (
            np.asarray(previous.emission.loc),
            np.asarray(previous.emission.covariance),
        )
        weights = posterior(previous, x)
        n, means, scatter = expected_moments(x, weights, loc, covariance)
        fitted = current.emission
        np.testing.assert_allclose(fitted.loc, means, atol=1e-9)
        reached = objective(np.asarray(fitted.t_factor), np.asarray(fitted.d_factor), n, scatter)
        assert reached == pytest.approx(best_by_bfgs(structure, bands, n, scatter), abs=1e-7)


def log_densities(model, x):
    laws = list(
        zip(np.asarray(model.emission.loc), np.asarray(model.emission.covariance), strict=True)
    )
    table = np.zeros((len(x), len(laws)))
    for row, out in zip(x, table, strict=True):
        if (o := ~np.isnan(row)).any():
            out[:] = [stats.multivariate_normal.logpdf(row[o], m[o], c[o][:, o]) for m, c in laws]
    return table


def posterior(model, x):
    chain = np.log(model.initial.probs), np.log(model.transitions.matrix)
    sequences = log_densities(model, x).reshape(40, 6, K)
    return np.concatenate([ch.inference.forward_backward(*chain, b).smoothed for b in sequences])


@pytest.mark.parametrize(("structure", "count"), COUNTS.items())
def test_parameter_counts(structure, count):
    emission = ch.MultivariateNormal(COLUMNS, structure)
    assert ch.HMM(emission, K).n_parameters == count
    assert ch.HMM(emission, K, endpoints=["died"]).n_parameters == count + 3
    held = ch.MultivariateNormal(COLUMNS, structure, loc=ch.fixed(np.zeros((K, P))))
    forward_only = ch.Transitions(allowed=np.triu(np.ones((K, K))))
    assert ch.HMM(held, K, transitions=forward_only).n_parameters == count - 12 - 3
    banded = ch.MultivariateNormal(COLUMNS, structure, bands=1)
    assert ch.HMM(banded, K).n_parameters == count - 3 * (K if structure[0] == "V" else 1)


def test_origin_and_units_cost_no_accuracy():
    x, shift, unit = draw(0.1), np.array([1e9, 0, -1e3, 0]), np.array([1, 1e-9, 1e-3, 1e9])
    x = (x * unit + shift - shift) / unit  # Both tables then hold the very same information.
    fits = []
    for a, b in [(np.zeros(P), np.ones(P)), (shift, unit)]:
        emission = ch.MultivariateNormal(
            COLUMNS, "EVA", loc=2.0 * np.arange(K)[:, None] * b + a, covariance=np.diag(b**2)
        )
        start = ch.HMM(emission, initial=np.full(K, 1 / K), transitions=np.full((K, K), 1 / K))
        fits.append(ch.fit(start, ch.Panel.from_arrays(x * b + a, [6] * 40)))
    jacobian = (~np.isnan(x)).sum(0) @ np.log(unit)
    assert fits[1].converged
    assert fits[1].log_likelihood + jacobian == pytest.approx(fits[0].log_likelihood, abs=1e-5)
    np.testing.assert_allclose(
        np.asarray(fits[1].model.emission.d_factor) / unit**2,
        fits[0].model.emission.d_factor,
        rtol=1e-3,
    )


def test_a_pattern_for_nearly_every_row():
    rng, size = np.random.default_rng(1), 14
    roots = np.eye(size) + 0.2 * rng.normal(size=(2, size, size))
    emission = ch.MultivariateNormal(
        [f"x{j}" for j in range(size)], loc=rng.normal(size=(2, size)), covariance=roots @ roots.mT
    )
    model = ch.HMM(emission, initial=[0.3, 0.7], transitions=[[0.3, 0.7], [0.3, 0.7]])
    x = np.where(rng.random((300, size)) < 0.4, np.nan, rng.normal(size=(300, size)))
    data = ch.prepare(model, ch.Panel.from_arrays(x, [5] * 60))
    following, log_likelihood = ch.em_step(model, data)
    assert log_likelihood == pytest.approx(
        np.log(np.exp(log_densities(model, x)) @ [0.3, 0.7]).sum(), rel=1e-11
    )
    assert ch.em_step(following, data)[1] > log_likelihood
    # No table over patterns, which would be read whole for every block.
    assert not jax.tree.leaves(data.objective.groups[0].shared)


def test_held_and_tied_means_move_the_others_as_they_must():
    x = draw(0)[:, :2]
    held = ch.fixed([[0.5, 0]], where=[[True, False]])
    covariance = ch.fixed([[1, 0.8], [0.8, 1]])
    model = ch.HMM(ch.MultivariateNormal(COLUMNS[:2], loc=held, covariance=covariance), 1)
    fitted = ch.em_step(model, ch.Panel.from_arrays(x))[0].emission
    assert fitted.loc[0, 0] == 0.5
    assert fitted.loc[0, 1] == pytest.approx(x[:, 1].mean() - 0.8 * (x[:, 0].mean() - 0.5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structure": "VVV"}, "structure must be one of"),
        ({"bands": -1}, "bands"),
        ({"structure": "EEA", "covariance": [np.eye(2), 2 * np.eye(2)]}, "EEA"),
        ({"structure": "VVI", "covariance": np.diag([1, 2])}, "VVI"),
        ({"bands": 0, "covariance": [[1, 0.5], [0.5, 1]]}, "bands"),
    ],
)
def test_a_start_must_have_its_structure(options, message):
    with pytest.raises(ch.ModelError, match=message):
        ch.MultivariateNormal(["a", "b"], **options)


@pytest.mark.parametrize("structure", ["VVA", "EEI"])
def test_the_blocks_of_the_information_are_the_whole_of_it_at_a_maximum(structure):
    model = ch.HMM(ch.MultivariateNormal(COLUMNS, structure, bands=2), K)
    data = ch.prepare(model, ch.Panel.from_arrays(draw(0.1), [6] * 40))
    model = ch.initialize(model, data, jax.random.key(0))
    moments, prior = ch.e_step(model, data)[0].emission[0], data.objective.priors.emission[0]

    @jax.jit
    def both(emission, slopes):
        best = emission.maximise(moments, prior)
        by_hessian = AbstractTerm.preconditioner(best, moments, prior)
        return best.preconditioner(moments, prior)(slopes), by_hessian(slopes)

    rng = np.random.default_rng(0)
    slopes = [
        rng.normal(size=p.layout.shape) * p.layout.is_free for p in parameters_of(model.emission)
    ]
    for got, expected in zip(*both(model.emission, slopes), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-7, atol=1e-11)
