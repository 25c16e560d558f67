"""The simulation study of Martino, Guatteri and Paganoni: Table 1, and Figures 1 and 2.

python benchmarks/paper_simulation.py --out results

Model A joins its margins by a Gaussian copula, and model B takes them as independent. Both are
fitted with no values given and no zeros known, and no replication is dropped.
"""

import itertools
from pathlib import Path

import cyclopts
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree
from problems import panel
from recovery import blank_model, without_zeros

import copulahmm_jax as ch

SUBJECTS, VISITS = 250, 20
# As printed: the mean squared error and standard deviation for model A, then for model B.
PUBLISHED = {
    "a_11": (4.08e-4, 0.0213, 9.04e-3, 0.0558),
    "a_12": (3.04e-4, 0.0203, 8.24e-3, 0.0382),
    "a_13": (8.85e-5, 0.0129, 1.34e-4, 0.0093),
    "a_21": (1.33e-3, 0.0249, 2.95e-2, 0.0827),
    "a_22": (1.4e-3, 0.0266, 2.77e-2, 0.0792),
    "a_23": (6.08e-5, 0.0111, 8.62e-5, 0.0131),
    "p_1": (6.01e-4, 0.0155, 6.01e-4, 0.0270),
    "p_2": (1.20e-3, 0.0185, 7.7e-1, 0.0653),
    "p_3": (8.31e-5, 0.0080, 3.02e-1, 0.0072),
    "lambda_11": (6.90e-2, 0.2624, 12.01, 1.3959),
    "lambda_21": (4.39e-3, 0.0956, 6.87e-2, 0.4919),
    "mu_11": (1.8e-2, 0.1117, 1.90e-2, 0.1346),
    "mu_21": (8.98e-4, 0.0335, 1.87e-2, 0.0588),
    "lambda_12": (1.49e-3, 0.0424, 1.90, 1.0137),
    "lambda_22": (1.49e-3, 0.0186, 1.03e-2, 0.0241),
    "mu_12": (3.10e-2, 0.0797, 2.51e-1, 0.3171),
    "mu_22": (3.02e-3, 0.0562, 4.92, 1.4875),
    "lambda_13": (2.37e-5, 0.0025, 1.33e-5, 0.0035),
    "lambda_23": (1.52e-7, 0.0003, 3.34e-7, 0.0004),
    "mu_13": (1.92e-5, 0.0045, 3.29e-5, 0.0041),
    "mu_23": (1.88e-6, 0.0012, 1.42e-6, 0.0013),
    "rho_1": (7.45e-5, 0.0647, np.nan, np.nan),
    "rho_2": (4.76e-6, 0.034, np.nan, np.nan),
    "rho_3": (5.77e-6, 0.0223, np.nan, np.nan),
    "sigma_1": (2.56e-7, 0.0192, np.nan, np.nan),
    "sigma_2": (8.41e-5, 0.0231, np.nan, np.nan),
    "sigma_3": (6.72e-6, 0.0244, np.nan, np.nan),
}
WITHOUT_CORRELATIONS = 21


@jax.jit
def quantities(model: ch.HMM) -> jax.Array:
    """The table's parameters, in its order. Model B's correlations are NaN."""
    branches = [model.emission.branches[level] for level in (1, 0)]
    rates = [branch.margins[column].rate for branch in branches for column in ("gap", "stay")]
    correlations = [
        jnp.full(3, jnp.nan) if branch.copula is None else branch.copula.correlation[:, 0, 1]
        for branch in branches
    ]
    chain = [model.transitions.matrix[:2].ravel(), model.emission.probs[:, 1]]
    return jnp.concatenate([*chain, jnp.stack(rates, 1).ravel(), *correlations])


def cramer_rao(truth: ch.HMM, subjects: int, seed: int, group: int = 10) -> np.ndarray:
    """The least standard deviation of an unbiased estimate of each quantity, with zeros known.

    The information is the covariance of the score, here over groups of simulated subjects.
    """
    data = panel(ch.simulate(truth, [VISITS] * subjects, seed=seed))
    leaves, unravel = ravel_pytree(truth)
    score = jax.jit(lambda batch: ravel_pytree(jax.grad(ch.log_likelihood)(truth, batch))[0])
    scores = np.array([score(batch) for batch in ch.batches(truth, data, group, jax.random.key(0))])
    information = scores.T @ scores * SUBJECTS / subjects
    slopes = np.asarray(jax.jit(jax.jacfwd(lambda x: quantities(unravel(x))))(leaves))
    return np.sqrt(np.diag(slopes @ np.linalg.solve(information, slopes.T)))


def matched(model: ch.HMM, true: np.ndarray) -> np.ndarray:
    """The quantities under the numbering of the states that is nearest to the truth."""
    orders = itertools.permutations(range(3))
    each = np.array([quantities(ch.reorder_states(model, order)) for order in orders])
    shares, rates = slice(6, 9), slice(9, WITHOUT_CORRELATIONS)
    distances = abs(np.log(each[:, rates] / true[rates])).sum(1)
    return each[(distances + abs(each[:, shares] - true[shares]).sum(1)).argmin()]


def replicate(
    truth: ch.HMM, seeds: range, restarts: int
) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
    """The errors of models A and B, and how each of A's fits compares with two others."""
    true, errors, checks = np.asarray(quantities(truth)), [], []
    for seed in seeds:
        data = panel(ch.simulate(truth, [VISITS] * SUBJECTS, seed=seed))
        models = blank_model(3), blank_model(3, with_copula=False)
        a, b = (ch.fit(model, data, restarts=restarts, progress=False) for model in models)
        errors.append([matched(fit.model, true) - true for fit in (a, b)])
        from_truth = ch.fit(without_zeros(truth), data, progress=False)
        staged = ch.fit(a.model, data, solver=ch.IFM(), max_iter=1000, progress=False)
        checks.append(
            {
                "converged": a.converged and b.converged,
                "below_truth": from_truth.log_likelihood - a.log_likelihood,
                "ifm_gap": a.log_likelihood - staged.log_likelihood,
                "ifm_converged": staged.converged,
            }
        )
    return np.array(errors)[:, 0], np.array(errors)[:, 1], pd.DataFrame(checks)


def table_1(true: np.ndarray, bound: np.ndarray, a: np.ndarray, b: np.ndarray) -> pd.DataFrame:
    published = np.array(list(PUBLISHED.values())).T
    columns = {"true": true, "bound_sd": bound, "bound_mse": bound**2}
    for name, errors, (mse, sd) in (("a", a, published[:2]), ("b", b, published[2:])):
        columns |= {f"{name}_mse": (errors**2).mean(0), f"{name}_sd": errors.std(0, ddof=1)}
        columns |= {f"paper_{name}_mse": mse, f"paper_{name}_sd": sd}
    return pd.DataFrame(columns, list(PUBLISHED))


def judge(errors: np.ndarray, bound: np.ndarray) -> bool:
    """Limits that maximum likelihood meets in all but 1 in 1,000 studies of 50 replications."""
    z = errors / bound
    checks = [
        ("each parameter's RMSE", np.sqrt((z**2).mean(0)), 0.55, 1.75),
        ("each mean error", z.mean(0), -0.75, 0.75),
        ("the RMSE over all", np.sqrt((z**2).mean(keepdims=True)), 0.90, 1.17),
    ]
    print(
        "\nModel A's errors, in Cramér-Rao standard deviations (the limits are for 50 data sets):"
    )
    for what, values, low, high in checks:
        print(f"  {what}: {values.min():.2f} to {values.max():.2f}, limits {low} to {high}")
    return all(low <= values.min() and values.max() <= high for _, values, low, high in checks)


def out_of_reach(table: pd.DataFrame) -> None:
    from scipy.stats import chi2

    # An efficient estimator's MSE over 50 data sets is below this share of the bound 1 time in 1e4.
    ratio = table["bound_mse"] / table["paper_a_mse"]
    beyond = ratio[ratio > 50 / chi2.ppf(1e-4, 50)]
    print("\nNo estimator that does not know the truth can reach these published MSEs of model A:")
    for name, times in beyond.items():
        print(f"  {name}: {times:,.1f} times below the Cramér-Rao bound")
    # A printed SD may have been rounded up by half of its last digit.
    for model in "ab":
        least = 49 / 50 * (table[f"paper_{model}_sd"] - 5e-5) ** 2
        names = table.index[table[f"paper_{model}_mse"] < least]
        print(
            f"{len(names)} of model {model.upper()}'s published MSEs lie below the variance "
            f"printed beside them, which no 50 numbers can do: {', '.join(names)}."
        )
    print("Model B's published MSE of 0.77 for p_2 exceeds the largest possible, 0.7² = 0.49.")


def figures(truth: ch.HMM, seed: int, out: Path) -> None:
    table = ch.simulate(truth, [VISITS] * SUBJECTS, seed=seed)
    labels = {"gap": "X2 (gap)", "stay": "X3 (stay)", "icu": "X1"}
    ch.plot.scatter(table, "gap", "stay", by="icu", labels=labels).savefig(out / "figure_1.png")
    selection = ch.select({k: blank_model(k) for k in range(2, 6)}, panel(table))
    selection.plot().savefig(out / "figure_2.png")
    picks = selection.table[["aic", "bic"]].idxmin()
    print(
        f"\nFigure 2: AIC picks {picks['aic']} states and BIC {picks['bic']}. The paper's pick 3."
    )


def main(
    *,
    replications: int = 50,
    restarts: int = 10,
    bound_subjects: int = 100_000,
    seed: int = 0,
    out: Path = Path("results"),
) -> None:
    """Print Table 1 beside the published one and the Cramér-Rao bounds, and draw the figures.

    Args:
        replications: Data sets of 250 subjects with 20 visits.
        restarts: Of each fit.
        bound_subjects: Simulated for the bounds; 100,000 give them to about 1%.
        seed: Of the first data set.
        out: The folder for table_1.csv, figure_1.png and figure_2.png.
    """
    out.mkdir(parents=True, exist_ok=True)
    truth = ch.datasets.paper_model()
    bound = cramer_rao(truth, bound_subjects, seed + replications)
    a, b, checks = replicate(truth, range(seed, seed + replications), restarts)
    table = table_1(np.asarray(quantities(truth)), bound, a, b)
    table.to_csv(out / "table_1.csv", index_label="parameter")
    print(table.to_string(float_format="{:.3g}".format, na_rep="-"))
    print("PASS" if judge(a, bound) else "FAIL")

    gaps, better = checks["ifm_gap"], (table["a_mse"] < table["b_mse"]).sum()
    print(
        f"\nOf {replications} data sets, both fits converged in {checks['converged'].sum()}, and A "
        f"ended within 1e-3 of the fit from the truth in {(checks['below_truth'] < 1e-3).sum()}.\n"
        f"A's MSE is below B's for {better} of their {WITHOUT_CORRELATIONS} common parameters.\n"
        f"IFM, started at the maximum, ends {gaps.mean():.2f} below it on average "
        f"({gaps.min():.2f} to {gaps.max():.2f}); it converged in {checks['ifm_converged'].sum()}."
    )
    out_of_reach(table)
    figures(truth, seed, out)


if __name__ == "__main__":
    cyclopts.run(main)
