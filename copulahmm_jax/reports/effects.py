"""The effects of covariates: a forest plot, its table and the curves of splines."""

import re
from collections.abc import Iterator, Sequence

from copulahmm_jax import plot
from copulahmm_jax.analysis.effects import effects as effects_table
from copulahmm_jax.analysis.effects import estimated_contrasts
from copulahmm_jax.data.formula import columns_of, parse
from copulahmm_jax.data.places import counted
from copulahmm_jax.parameters.linear import Linear
from copulahmm_jax.parameters.regression import has_random_effects, regressions_of
from copulahmm_jax.plot.forest import described, draw_forest, handy_steps
from copulahmm_jax.reports.blocks import (
    Block,
    Cell,
    Finding,
    Record,
    image,
    interval_cell,
    number,
    table,
)
from copulahmm_jax.reports.study import Study

_MEANINGS = {
    "hazard ratio": "A hazard ratio of 2 doubles the rate of a move.",
    "odds ratio": "A move's odds ratio is against staying, at one visit, and is no hazard ratio.",
    "geometric mean ratio": "A geometric mean ratio of 2 doubles the median.",
    "cumulative odds ratio": "A cumulative odds ratio above 1 makes higher grades likelier.",
}
_MAX_NAMED = 4
_BASIS = re.compile(r"\b(bs|cr|poly)\(")


def effects(study: Study) -> Iterator[Block]:
    """Yield the section on covariates, which is empty for a model without any."""
    regressions = regressions_of(study.model)
    if any(estimated_contrasts(study.model)):
        yield from _coefficients(study)
    # The coefficients of a spline, and the weights of a network, mean nothing alone.
    formulas = [parse(r.design.formula) for r in regressions if r.design.formula]
    calls = [call for formula in formulas for call in formula.smooths.values()]
    calls += [
        f for formula in formulas for text, f in formula.factors.items() if _BASIS.match(text)
    ]
    curved = [column for call in calls for column in columns_of(call)]
    curved += [c for r in regressions if not isinstance(r, Linear) for c in r.design.columns]
    for column in dict.fromkeys(curved):
        yield image(
            f"The effect of {study.named(column)}",
            "Other covariates are at their medians or commonest levels.",
            lambda column=column: plot.effect(study.fitted, column, labels=study.labels),
        )


def _coefficients(study: Study) -> Iterator[Block]:
    per, method = handy_steps(study.observed), study.method
    found = effects_table(study.fit if method else study.model, per, method=method or "auto")
    found = found.loc[[not _BASIS.search(term) for term in found["term"]]]
    if found.empty:
        return
    found = described(found, study.model, per, study.labels)
    kinds = {*found["kind"]}
    if not any("→" in target for target in found["target"]):
        kinds.discard("odds ratio")
    note = " ".join(words for kind, words in _MEANINGS.items() if kind in kinds)
    if has_random_effects(study.model):
        note += " Under random effects, each compares subjects whose own effects are the same."
    key = "A grey interval crosses the line: there may be no effect at all. " * bool(method)
    yield image("The effects of covariates", key + note, lambda: draw_forest(found, 0.95))
    records = sorted(
        found.to_dict("records"), key=lambda row: [*found["cause"]].index(row["cause"])
    )
    rows = [
        [Cell(row["cause"], f"on {row['target']}"), Cell(row["kind"]), interval_cell(row)]
        + ([_pvalue(row["pvalue"])] if method else [])
        for row in records
    ]
    header = ["Effect", "Kind", "Estimate", *["p-value"] * bool(method)]
    note = "The p-values make no allowance for their number." * bool(method)
    yield table("Each effect", header, rows, note)
    if method:
        yield from _findings(records)


def _findings(rows: Sequence[Record]) -> Iterator[Finding]:
    """Yield a sentence on each of the clearest effects."""
    clear = sorted((row for row in rows if row["pvalue"] < 0.05), key=lambda row: row["pvalue"])
    words = f"Of {counted(len(rows), 'effect')} of covariates, {len(clear) or 'none'} "
    words += f"{'are' if len(clear) > 1 else 'is'} clear at p < 0.05"
    yield Finding(words + (". The clearest:" if clear[_MAX_NAMED:] else ":" if clear else "."))
    for row in clear[:_MAX_NAMED]:
        cell = interval_cell(row)
        size = f"{row['kind']} {cell.text} ({cell.detail})"
        yield Finding(f"{row['cause']}, on {row['target']}: {size}", is_item=True)


def _pvalue(value: float) -> str:
    return "<0.001" if value < 0.001 else number(value, 2)
