"""What the residuals say of the distributions, and of likeness within subjects."""

from collections.abc import Iterator, Mapping

import numpy as np

from copulahmm_jax import plot
from copulahmm_jax.analysis.goodness import GoodnessOfFit
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.plot.fitted import Fitted
from copulahmm_jax.plot.residuals import DEFAULT_COLUMNS, residuals_by_column
from copulahmm_jax.plot.variables import Values
from copulahmm_jax.reports import remedies
from copulahmm_jax.reports.blocks import Block, Verdict, image, listed, number, percent, table
from copulahmm_jax.reports.persistence import MIN_PAIRS, MIN_SUBJECTS, Likeness, likeness

# How often each check may doubt a true model, over all columns together.
SIGNIFICANCE = 0.01
# A distribution function may be off by this much, and this share of the residuals may be far out.
_MAX_DISTANCE, _MAX_FAR_OUT = 0.05, 0.01
_FAR_OUT = 3


def residual_checks(
    fitted: Fitted, labels: Mapping[str, str], test: GoodnessOfFit | None
) -> Iterator[Block]:
    """Yield the verdicts and figures that rest on the residuals."""
    try:
        by_column = residuals_by_column(fitted, None)
    except (DataError, ModelError) as error:
        yield Verdict(None, "There are no residuals to check.", str(error))
        return
    significance = SIGNIFICANCE / len(by_column)
    truncated = f" These are the first {DEFAULT_COLUMNS} columns."
    truncated *= len(fitted.variables) > DEFAULT_COLUMNS
    yield _shapes(by_column, labels, significance)
    yield image(
        "Residuals against the normal distribution",
        "A residual says how surprising a value is, given the subject's earlier visits and the "
        "columns before it: 0 is as expected, and beyond ±2 is rare. Under the model each dot lies "
        f"in the band 95% of the time.{truncated}",
        lambda: plot.qq(fitted, labels=labels),
    )
    found = {
        column: alike
        for column, values in by_column.items()
        if (alike := likeness(values, fitted.panel.subject, significance))
    }
    if found:
        yield _levels(fitted, found, labels)
        yield _memory(fitted, found, labels)
    else:
        evidence = f"That needs {MIN_PAIRS} values that follow another of the same subject."
        yield Verdict(None, "Likeness between a subject's visits is unknown.", evidence)
    yield image(
        "Autocorrelation of the residuals",
        "Under the model one value in 20 lies outside the band. Values that stay high at every lag "
        f"say that subjects differ, and values that fade say that they persist.{truncated}",
        lambda: plot.autocorrelation(fitted, labels=labels),
    )
    if test is not None:
        yield from _goodness(test)


def _shapes(
    by_column: Mapping[str, Values], labels: Mapping[str, str], significance: float
) -> Verdict:
    """Return whether the residuals are standard normal, in the middle and in the tails."""
    from scipy.special import bdtrc, kolmogorov, ndtr

    faults, expected = [], 2 * ndtr(-_FAR_OUT)
    for column, values in by_column.items():
        scores = np.sort(values[~np.isnan(values)])
        n, name = len(scores), labels.get(column, column)
        distance = np.abs(ndtr(scores) - (np.arange(n) + 0.5) / n).max() + 0.5 / n
        n_far = int((np.abs(scores) > _FAR_OUT).sum())
        if n_far > _MAX_FAR_OUT * n and bdtrc(n_far - 1, n, expected) < significance / 2:
            faults.append(
                f"{name} has {percent(n_far / n)} of its values far out, where the model expects "
                f"{percent(expected)}"
            )
        elif distance > _MAX_DISTANCE and kolmogorov(distance * n**0.5) < significance / 2:
            faults.append(f"the percentiles of {name} are off by up to {100 * distance:.0f} points")
    if not faults:
        evidence = (
            f"No column's percentiles are clearly off by over {100 * _MAX_DISTANCE:.0f} points, "
            "and none has too many extreme values."
        )
        return Verdict(True, "The distributions suit the measurements.", evidence)
    evidence = f"In the residuals, {listed(faults)}. Try another distribution, or more states."
    return Verdict(False, "Some distributions do not suit their measurements.", evidence)


def _levels(fitted: Fitted, found: Mapping[str, Likeness], labels: Mapping[str, str]) -> Verdict:
    """Return whether subjects have levels of their own."""
    if all(alike.level is None for alike in found.values()):
        evidence = f"That needs {MIN_SUBJECTS} subjects with two visits or more."
        return Verdict(None, "Differences between subjects are unknown.", evidence)
    shares = {column: alike.level for column, alike in found.items() if alike.level}
    if not shares:
        evidence = "No clear part of the residuals' variance lies between subjects."
        if any(alike.memory for alike in found.values()):
            evidence += " Values that persist can hide one, so look again once they are modelled."
        return Verdict(True, "Subjects show no differences that the model misses.", evidence)
    columns = sorted(shares, key=lambda column: -shares[column])
    sizes = [f"{percent(shares[c])} for {labels.get(c, c)}" for c in columns]
    return Verdict(
        False,
        "Subjects differ in ways that the model misses.",
        f"Some lie above it and others below it at all their visits: the share of the residuals' "
        f"variance that lies between subjects is {listed(sizes)}. The states may then stand for "
        "kinds of subject, and not for stages.",
        remedies.for_levels(fitted, columns[0]),
    )


def _memory(fitted: Fitted, found: Mapping[str, Likeness], labels: Mapping[str, str]) -> Verdict:
    """Return whether values carry over to the next visit, beyond any level of the subject's."""
    columns = sorted((c for c in found if found[c].memory), key=lambda c: -found[c].neighbours)
    if not columns:
        largest = max(alike.neighbours for alike in found.values())
        evidence = (
            f"The correlation of a residual with the next is at most {number(largest, 2)}"
            + ", which the differences between subjects explain"
            * any(alike.level for alike in found.values())
        )
        return Verdict(True, "Values do not persist beyond what the model allows.", f"{evidence}.")
    sizes = [
        f"{found[c].neighbours:.2f} for {labels.get(c, c)}"
        + f" ({found[c].memory:.2f} about the subject's own level)" * bool(found[c].level)
        for c in columns
    ]
    return Verdict(
        False,
        "Values persist from one visit to the next.",
        f"A value above the model's expectation tends to be followed by another: the residuals' "
        f"autocorrelation is {listed(sizes)}, where it should be 0. The model thus counts the same "
        "news twice, and is too sure of the states.",
        remedies.for_memory(fitted, columns[0]),
    )


def _goodness(test: GoodnessOfFit) -> Iterator[Block]:
    is_sound = bool(test.pvalue > 0.05)
    finding = f"The test of fit {'does not reject' if is_sound else 'rejects'} the model."
    evidence = f"Its p-value is {number(test.pvalue, 2)}."
    evidence += " On large data it rejects for faults too small to matter." * (not is_sound)
    yield Verdict(is_sound, finding, evidence)
    rows = [["All parts", number(test.statistic), number(test.pvalue, 2)]]
    for row in test.table.to_dict("records"):
        rows.append([row["part"], number(row["statistic"]), number(row["pvalue"], 2)])
    note = f"From {len(test.replicates):,} data sets, simulated from the fit and refitted."
    yield table("Goodness of fit", ["Part", "Distance", "p-value"], rows, note)
