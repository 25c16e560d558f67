"""The likelihood-ratio test of one fitted model against a larger one."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from copulahmm_jax.analysis.effects import pvalues
from copulahmm_jax.analysis.nesting import Embedding, embedding, n_classes
from copulahmm_jax.analysis.replicates import simulator
from copulahmm_jax.analysis.resampling import MANY_FAILED, check_refittable
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.engine.coordinates import Coordinates
from copulahmm_jax.engine.maximisation import rounding_noise
from copulahmm_jax.engine.prepared import prepare
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.fitting.fit import fit as fit_model
from copulahmm_jax.fitting.progress import Report, reporting
from copulahmm_jax.fitting.result import Fit, Method
from copulahmm_jax.fitting.run import Settings, settings_seed
from copulahmm_jax.fitting.starts import forgotten
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.tracing import check_not_traced
from copulahmm_jax.parameters.log_prior import has_prior
from copulahmm_jax.parameters.part import parameters_of

if TYPE_CHECKING:
    import pandas as pd

# Simulating stops at this many statistics as large as the data's (Besag and Clifford, 1991).
ENOUGH = 10
# Statistics that differ by less than this are equal, as when both are 0 but for a tolerance.
TIE = 1e-2
_LEVEL, _ANY = 0.95, (-np.inf, np.inf)


@dataclass(frozen=True, eq=False)
class LikelihoodRatioTest:
    """The outcome of `likelihood_ratio_test`."""

    statistic: float
    """Twice the gain in log-likelihood. Sampling weights are scaled by `Fit.weight_scale`."""
    df: float
    """The difference in the numbers of parameters, which with splines are effective ones."""
    pvalue: float
    method: str
    """What gave the p-value: "chi-squared", "robust", "bootstrap" or "parametric"."""
    design_effect: float = 1.0
    """How many times more the tested estimates vary among subjects than the model says."""
    replicates: Float[np.ndarray, " replicates"] = field(
        default_factory=lambda: np.zeros(0), repr=False
    )
    """Under "parametric", the statistic of each simulated cohort."""
    failures: dict[str, int] = field(default_factory=dict, repr=False)
    """Why other cohorts could not be fitted, and how many."""


def likelihood_ratio_test(
    smaller: Fit,
    larger: Fit,
    *,
    method: Method | Literal["parametric"] = "auto",
    replicates: int = 99,
    seed: int | PRNGKeyArray = 0,
    progress: bool | Report | None = None,
) -> LikelihoodRatioTest:
    """Return the test of whether `larger` fits the same data better than chance would allow.

    The statistic is compared with chi-squared where that holds, and is corrected for a wrong model
    or sampling weights where the intervals of `larger` are. For the number of states, a value on a
    boundary, or a penalised fit, it is compared with those of cohorts simulated from `smaller`.

    Args:
        smaller: A converged fit of a special case of the other model.
        larger: A converged fit to the same data.
        method: "auto" follows the intervals of `larger`. "delta" and "profile" trust the model,
            and "robust" and "bootstrap" correct the test as they do an interval. "parametric"
            always simulates.
        replicates: The most cohorts to simulate. The least p-value is 1 / (1 + `replicates`).
        seed: The same seed gives the same test.
        progress: As in `fit`.
    """
    check_not_traced("likelihood_ratio_test", seed)
    _check_fits(smaller, larger, method, replicates)
    nested = embedding(smaller, larger)
    statistic = _statistic(smaller, larger)
    df = larger.effective_parameters - smaller.effective_parameters
    is_penalised = _is_penalised(smaller) or _is_penalised(larger)
    if not is_penalised and statistic < -TIE - 10 * rounding_noise(larger.log_likelihood):
        raise ModelError(
            f"The larger model is {-statistic / 2:.3g} nats below its own special case, so it is "
            "not at its maximum. Fit it again with more starts, as fit(model, data, restarts=100)."
        )
    statistic = statistic if is_penalised else max(statistic, 0.0)
    is_regular = smaller.model.state_map == larger.model.state_map and not nested.is_on_boundary
    is_regular &= n_classes(smaller.model) == n_classes(larger.model)
    if is_regular and not is_penalised and method != "parametric":
        return _by_limit(larger, nested, statistic, method)
    if method in ("delta", "robust", "profile"):
        why = "the number of states, phases or classes, or a value on a boundary"
        why = "a penalised fit" if is_regular else why
        raise ModelError(f"The chi-squared limit fails for {why}. Leave `method` out, to simulate.")
    inflation = 1.0
    if is_regular and method != "parametric":
        # Directions that a penalty has emptied add nothing, to the excess or to `df`.
        ratios = _variance_ratios(larger, nested.restrictions()[0], method)[0]
        inflation += max(float((ratios - 1).sum()), 0) / max(df, 1)
    with reporting(progress, "Simulating") as report:
        simulated, failures = _simulated(
            smaller, larger, nested, is_regular, statistic / inflation, replicates, seed, report
        )
    count = (simulated >= statistic / inflation - TIE).sum()
    pvalue = count / len(simulated) if count == ENOUGH else (count + 1) / (len(simulated) + 1)
    return LikelihoodRatioTest(
        statistic, df, float(pvalue), "parametric", inflation, simulated, failures
    )


def _check_fits(smaller: Fit, larger: Fit, method: str, replicates: int) -> None:
    if method not in (methods := (*get_args(Method), "parametric")):
        raise ModelError(f"method must be one of {methods}, but is {method!r}.")
    for fit in (smaller, larger):
        check_refittable(fit, replicates)
        if any(p.holds_weights for p in parameters_of(fit.model)):
            raise ModelError(
                'A network or module has no likelihood-ratio test. Use select(criterion="cv").'
            )
    sizes = [(fit.n_parameters, fit.model.n_states) for fit in (smaller, larger)]
    if sizes[0][0] >= sizes[1][0] or sizes[0][1] > sizes[1][1]:
        raise ModelError(
            f"The first model is not nested in the second: its parameters and states number "
            f"{sizes[0]}, against {sizes[1]}. Give the smaller fit first. To compare models that "
            "are not nested, use select()."
        )


def _statistic(smaller: Fit, larger: Fit) -> float:
    return 2 * larger.weight_scale * (larger.log_likelihood - smaller.log_likelihood)


def _is_penalised(fit: Fit) -> bool:
    """Return whether the fit is anything but a maximum of the likelihood itself."""
    has_function = fit.settings is not None and fit.settings.prior is not None
    has_penalty = fit.pseudo_rows is not None or has_function or has_prior(fit.model)
    return has_penalty or fit.solver in ("IFM", "ViterbiEM")


def _by_limit(
    larger: Fit, nested: Embedding, statistic: float, method: Method
) -> LikelihoodRatioTest:
    """Return the test by the statistic's limit, a sum of chi-squares times ratios of variances.

    The sum is matched by its mean and variance (Rao and Scott, 1984).
    """
    from scipy.special import chdtrc

    df = larger.n_parameters - nested.smaller.n_parameters
    plain = LikelihoodRatioTest(statistic, df, float(chdtrc(df, statistic)), "chi-squared")
    if method in ("delta", "profile"):
        return plain
    rows, nulls = nested.restrictions()
    ratios, used = _variance_ratios(larger, rows, method)
    if not len(ratios):
        return plain
    mean = float(ratios.mean())
    freedom = df * mean**2 / (ratios**2).mean()
    pvalue = chdtrc(freedom, statistic * freedom / (df * mean))
    if df == 1:  # Then the test is that of one estimate, and is to agree with its interval.

        def tested(model: HMM) -> np.ndarray:
            return rows @ Coordinates(model).centre - nulls

        table = larger.estimate(tested, method, bounds=_ANY)
        (pvalue,) = pvalues(larger, tested, table, method, _LEVEL)
    return LikelihoodRatioTest(statistic, df, float(pvalue), used, mean)


def _variance_ratios(
    fit: Fit, rows: Float[np.ndarray, "tested free"], method: Method
) -> tuple[Float[np.ndarray, " regular"], str]:
    """Return the eigenvalues of the tested estimates' covariance over the model's, and its source.

    There are none if the method trusts the model. An estimate on a boundary has no variance, and
    is left out. The variances are those that the intervals imply, so they allow for few subjects.
    """
    from scipy.special import ndtri

    if method == "auto" and isinstance(fit.information, str):
        return np.zeros(0), method
    used = fit.intervals.choice if method == "auto" else method
    if used in ("delta", "profile"):
        return np.zeros(0), used

    def table_of(weights: np.ndarray, method: Method) -> "pd.DataFrame":
        return fit.estimate(lambda m: weights @ Coordinates(m).centre, method, bounds=_ANY)

    local = table_of(rows, "delta")
    if not len(rows := rows[local["identified"] & ~local["boundary"]]):
        return np.zeros(0), used
    if method == "auto" and any(table_of(rows, method)["method"] == "bootstrap"):
        used = "bootstrap"
    factor = rows @ fit.intervals.information.regular.T
    rows = np.linalg.solve(np.linalg.qr(factor.T, "r").T, rows)
    # The variance of a sum gives the covariance of its two parts.
    first, second = np.triu_indices(len(rows), 1)
    table = table_of(np.vstack([rows, rows[first] + rows[second]]), used)
    errors, sums = np.split(table["std_error"].to_numpy(float), [len(rows)])
    correlation = np.eye(len(rows))
    correlation[second, first] = np.nan_to_num(
        (sums**2 - errors[first] ** 2 - errors[second] ** 2) / (2 * errors[first] * errors[second])
    ).clip(-1, 1)
    widths = (
        (table["upper"] - table["lower"]).to_numpy(float)[: len(rows)] / 2 / ndtri((1 + _LEVEL) / 2)
    )
    return np.linalg.eigvalsh(correlation * widths * widths[:, None]).clip(0), used


def _simulated(
    smaller: Fit,
    larger: Fit,
    nested: Embedding,
    is_regular: bool,
    observed: float,
    replicates: int,
    seed: int | PRNGKeyArray,
    report: Report,
) -> tuple[Float[np.ndarray, " replicates"], dict[str, int]]:
    """Return the statistics of cohorts from the smaller model, and why any others failed."""
    # A cohort holds the covariates of the model that it is drawn from.
    has_all = {*larger.model.predictors} <= {*smaller.model.predictors}
    truth = smaller.model if has_all else nested(smaller.model)
    if absent := sorted({*larger.model.covariates} - {*truth.covariates}):
        raise ModelError(
            f"Cohorts from a model without classes would lack {absent}, which bear only on the "
            "class. Test the number of classes without that formula."
        )
    draw = simulator(truth, prepare(truth, larger.own_data().source.panel))
    # Spare states or a boundary give many maxima. Under a weaker search than the data had, the
    # simulated statistics would be too small.
    start = larger.model if is_regular else forgotten(larger.model)
    statistics, failures = [], Counter()
    for number, rng in enumerate(np.random.default_rng(settings_seed(seed)).spawn(replicates)):
        try:
            panel = draw(rng).source.panel
            fits = _refit(smaller, smaller.model, panel, rng), _refit(larger, start, panel, rng)
            statistics.append(_statistic(*fits))
        except (DataError, ModelError) as error:
            failures[str(error)] += 1
            if not statistics and number >= ENOUGH:
                break
        report((number + 1) / replicates, "refitting both models")
        if sum(value >= observed - TIE for value in statistics) == ENOUGH:
            break
    if failed := failures.total():
        problem = f"{failed} of {failed + len(statistics)} simulated cohorts could not be fitted: "
        if not statistics:
            raise ModelError(problem + failures.most_common(1)[0][0])
        if failed > MANY_FAILED * (failed + len(statistics)):
            warnings.warn(problem + failures.most_common(1)[0][0], stacklevel=3)
    return np.array(statistics), dict(failures)


def _refit(fit: Fit, start: HMM, panel: Panel, rng: np.random.Generator) -> Fit:
    """Return the fit of `start` to a simulated cohort, under the options of `fit`."""
    settings = fit.settings or Settings()
    return fit_model(
        start,
        panel,
        solver=settings.solver,
        seed=int(rng.integers(2**31)),
        penalty=settings.penalty,
        prior=settings.prior,
        tol=settings.tol,
        max_iter=settings.max_iter,
        progress=False,
    )
