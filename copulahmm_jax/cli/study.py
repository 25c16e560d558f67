"""The command `copulahmm demo`: the copula paper's heart-failure study, on a simulated cohort."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from jaxtyping import Float

import copulahmm_jax as ch
from copulahmm_jax.cli.files import DEMO_FILES as FILES
from copulahmm_jax.cli.files import check_outputs, drafts, older_results
from copulahmm_jax.cli.terminal import heading, progress, say, show, write
from copulahmm_jax.errors import for_command

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

N_PATIENTS = 2248
STATE_COUNTS = range(2, 8)
# This follow-up gives about the paper's number of rows and share of deaths.
MAX_ROWS, CHANCE_OF_LAST_ROW = 28, 0.1

Files = dict[str, Path]
_CAPTION = "Simulated data, from the paper's Table 2.\nThe Lombardy records are not public."
_IN_DAYS = "(days)"
# What tells the paper's states apart. The few ICU rows are too noisy to help.
_FEATURES = ("initial", "to died", "ICU share", "ward mean gap (days)", "ward mean stay (days)")


def run_study(
    out: Path,
    seed: int,
    n_patients: int = N_PATIENTS,
    state_counts: Sequence[int] = STATE_COUNTS,
    **fit_options: Any,
) -> None:
    """Print the study and write `FILES` to `out`. `state_counts` must include the paper's 5."""
    outputs = [out / name for name in FILES]
    check_outputs(outputs)
    with drafts(outputs, older_results(out)) as paths:
        files = dict(zip(FILES, paths, strict=True))
        _study(files, seed, n_patients, state_counts, progress=progress(), **fit_options)
    heading("Files (all from simulated data)")
    width = max(len(str(path)) for path in outputs)
    for path, content in zip(outputs, FILES.values(), strict=True):
        write(f"{path!s:{width}}  {content}")


def _study(
    out: Files, seed: int, n_patients: int, state_counts: Sequence[int], **fit_options: Any
) -> None:
    say(
        'The heart-failure study of "Multivariate Hidden Markov Models for disease progression" '
        "(Martino, Guatteri and Paganoni). THE DATA ARE SIMULATED from the paper's Table 2, "
        f"with seed {seed}, since the Lombardy records are not public."
    )
    truth = ch.datasets.heart_failure_model()
    cohort = simulate_cohort(truth, n_patients, seed)
    admissions = cohort.query("died == 0")
    _describe(cohort, admissions)
    _test_dependence(admissions, out)

    panel = ch.Panel.from_frame(cohort.drop(columns="state"), id="id", time="time")
    selection = _select(panel, state_counts, out, seed=seed, **fit_options)
    if truth.n_states not in selection.fits:
        raise ch.ModelError(f"The fit with {truth.n_states} states failed. Try another --seed.")
    fit = in_order_of(truth, selection.fits[truth.n_states])
    _compare(truth, fit, out)
    _decode(fit.model, panel, cohort, out)
    ch.save(fit, out["model.json"])


def simulate_cohort(truth: ch.HMM, n_patients: int, seed: int) -> "pd.DataFrame":
    """Return a table of patients drawn from `truth`, followed about as long as the paper's."""
    # With simulate's own stream, a patient's length would depend on their first state.
    (rng,) = np.random.default_rng(seed).spawn(1)
    lengths = np.minimum(MAX_ROWS, rng.geometric(CHANCE_OF_LAST_ROW, n_patients))
    return ch.simulate(truth, lengths, seed=seed)


def _describe(cohort: "pd.DataFrame", admissions: "pd.DataFrame") -> None:
    heading("1. The simulated cohort")
    patients, deaths = cohort["id"].nunique(), len(cohort) - len(admissions)
    lines = [
        ("", "simulated", "paper"),
        ("patients", f"{patients:,}", "2,248"),
        ("rows", f"{len(cohort):,}", "11,039"),
        ("patients who died", f"{deaths / patients:.1%}", "57.1%"),
        ("admissions with ICU", f"{admissions['icu'].mean():.1%}", "7.4%"),
        ("mean gap (days)", f"{admissions['gap'].mean():.1f}", "207.3"),
        ("mean stay (days)", f"{admissions['stay'].mean():.1f}", "10.8"),
    ]
    say(f"A row is one of {len(admissions):,} admissions or {deaths:,} deaths.")
    show("\n".join(f"{name:20}{ours:>10}{theirs:>10}" for name, ours, theirs in lines))
    say("The gap is the time to readmission, and the stay is the time in hospital.")


def _test_dependence(admissions: "pd.DataFrame", out: Files) -> None:
    heading("2. Do gap and stay depend on each other?")
    test = ch.hoeffding_test(admissions["gap"].to_numpy(), admissions["stay"].to_numpy())
    say(
        f"Hoeffding's test on {test.n:,} admissions: D = {test.statistic:.2g}, p = "
        f"{test.pvalue:.3g} (the paper has p = 0.0484). The rows of a patient are not "
        "independent, so the p-value is approximate. The test pools all states, whose weak "
        "correlations differ in sign, so it can miss the dependence that the model has."
    )
    labels = {"gap": "Time to readmission (days)", "stay": "Length of stay (days)", "icu": "ICU"}
    figure = ch.plot.scatter(admissions, "gap", "stay", by="icu", labels=labels)
    _save_figure(figure, out["scatter.png"])


def _select(
    panel: ch.Panel, state_counts: Sequence[int], out: Files, **fit_options: Any
) -> ch.Selection:
    heading("3. How many hidden states?")
    say(
        f"Fitting {', '.join(map(str, state_counts))} hidden states, each with death as a further "
        "state. All starting values come from the data, none from Table 2. This is the slow step."
    )
    block = ch.Joint({"gap": ch.Exponential(), "stay": ch.Exponential()}, ch.GaussianCopula())
    emission = ch.Gated("icu", {0: block, 1: block})
    models = {count: ch.HMM(emission, count, endpoints=["died"]) for count in state_counts}
    selection = ch.select(models, panel, n="subjects", **fit_options)

    table = selection.table.rename(columns={"bic": "bic_patients"})
    table["bic_visits"] = [selection.fits[k].bic if k in selection.fits else np.nan for k in models]
    criteria = ["aic", "bic_patients", "bic_visits"]
    columns = ["n_states", "n_parameters", "log_likelihood", *criteria, "converged", "warnings"]
    table[[*columns, "error"]].to_csv(out["selection.csv"], index=False)
    show(table[columns].to_string(index=False, float_format="%.1f"))
    by_aic, by_patients, by_visits = (table[name].idxmin() for name in criteria)
    say(
        f"BIC with n = patients, which is the one plotted, picks {by_patients} hidden states. "
        f"BIC with n = visits picks {by_visits}, and AIC picks {by_aic}. The cohort was simulated "
        "from 5 (the paper's N = 6 counts death)."
    )
    figure = selection.plot()
    figure.axes[0].set_ylabel("AIC, and BIC with n = patients")
    _save_figure(figure, out["selection.png"])
    return selection


def _compare(truth: ch.HMM, fit: ch.Fit, out: Files) -> None:
    heading("4. The five-state fit, with Table 2 in brackets")
    say(
        "After the fit, its states were renumbered to match the paper's. Here, in the warnings and "
        "in the files they count from 0: state 0 is the paper's State 1, and 5 is death."
    )
    table = _comparison(truth, fit.model)
    table.to_csv(out["comparison.csv"], index=False)
    show(_as_text(table))
    visits = np.array(fit.visits[: truth.n_states])
    icu_rows = visits * table.query("quantity == 'ICU share'")["fitted"].to_numpy()
    say(
        "Correlations are the copula's. The ICU estimates rest on few admissions: about "
        f"{', '.join(f'{rows:.0f}' for rows in icu_rows)} by state."
    )
    for warning in fit.warnings:
        say(f"Warning: {for_command(warning)}")


def _decode(model: ch.HMM, panel: ch.Panel, cohort: "pd.DataFrame", out: Files) -> None:
    heading("5. Decoding")
    decoded = cohort.rename(columns={"state": "true_state"}).astype({"icu": "Int64"})
    decoded["decoded_state"] = np.asarray(ch.viterbi(model, panel))
    decoded.to_csv(out["cohort.csv"], index=False)
    living = decoded.query("died == 0")
    right = (living["decoded_state"] == living["true_state"]).mean()
    commonest = living["true_state"].value_counts(normalize=True).max()
    say(
        f"Viterbi finds the true state of {right:.1%} of the admissions; always guessing the "
        f"commonest state would find {commonest:.1%}. Deaths are observed, and not counted."
    )


def _save_figure(figure: "Figure", path: Path) -> None:
    figure.suptitle(_CAPTION, fontsize="medium")
    figure.savefig(path, dpi=150)


def _quantities(model: ch.HMM) -> dict[str, Float[np.ndarray, " hidden"]]:
    """Return the entries of Table 2 by name, each with a value for every hidden state."""
    gate, transitions = cast(ch.Gated, model.emission), cast(ch.Transitions, model.transitions)
    moves = np.asarray(transitions.matrix)[: model.n_states]
    rows = {"initial": np.asarray(cast(ch.Initial, model.initial).probs)}
    rows |= {f"to {name}": column for name, column in zip(model.state_names, moves.T, strict=True)}
    rows["ICU share"] = np.asarray(gate.probs)[:, 1]
    for place, level in (("ICU", 1), ("ward", 0)):
        branch = cast(ch.Joint, gate.branches[level])
        for column, margin in branch.margins.items():
            rate = cast(ch.Exponential, margin).rate
            rows[f"{place} mean {column} {_IN_DAYS}"] = 1 / np.asarray(rate)
        copula = cast(ch.GaussianCopula, branch.copula)
        rows[f"{place} correlation"] = np.asarray(copula.correlation)[:, 0, 1]
    return rows


def _features(model: ch.HMM) -> Float[np.ndarray, "hidden features"]:
    """Return the coordinates by which fitted states are matched to the paper's."""
    rows = _quantities(model)
    # A probability's whole range then counts as much as a sevenfold mean.
    return np.stack([np.log(rows[n]) if _IN_DAYS in n else 2 * rows[n] for n in _FEATURES], 1)


def in_order_of(truth: ch.HMM, fit: ch.Fit) -> ch.Fit:
    """Return the fit with each state numbered as its match in `truth`, in the warnings too."""
    from scipy.optimize import linear_sum_assignment

    distances = abs(_features(truth)[:, None] - _features(fit.model)).sum(-1)
    order: list[int] = linear_sum_assignment(distances)[1].tolist()
    return dataclasses.replace(
        fit,
        model=ch.reorder_states(fit.model, order),
        visits=[fit.visits[state] for state in order] + fit.visits[len(order) :],
        warnings=[
            re.sub(r"(?<=\b[Ss]tate )\d+", lambda old: str(order.index(int(old[0]))), warning)
            for warning in fit.warnings
        ],
    )


def _comparison(truth: ch.HMM, fitted: ch.HMM) -> "pd.DataFrame":
    """Return a table of the paper's and the fitted value of each quantity in each state."""
    import pandas as pd

    estimates = _quantities(fitted)
    rows = [
        (name, state, value, estimates[name][state])
        for name, values in _quantities(truth).items()
        for state, value in enumerate(values)
    ]
    return pd.DataFrame(rows, columns=["quantity", "state", "table_2", "fitted"])


def _as_text(table: "pd.DataFrame") -> str:
    """Return a `_comparison` as text, with the states side by side as "fitted (Table 2)"."""
    width = table["quantity"].str.len().max()
    lines = [" " * width + "".join(f"{f'state {s}':>15}" for s in table["state"].unique())]
    for name, rows in table.groupby("quantity", sort=False):
        form = "z.1f" if _IN_DAYS in str(name) else "z.2f"
        pairs = zip(rows["fitted"], rows["table_2"], strict=True)
        cells = (f"{fitted:{form}} ({paper:{form}})" for fitted, paper in pairs)
        lines.append(f"{name:{width}}" + "".join(f" {cell:>14}" for cell in cells))
    return "\n".join(lines)
