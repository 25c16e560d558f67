"""The model, its choice among others, its figures and the software that made them."""

import platform
from collections.abc import Hashable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING

import jax
import numpy as np

from copulahmm_jax import plot
from copulahmm_jax.analysis.selection import Selection
from copulahmm_jax.chains.stationary import Stationary
from copulahmm_jax.data.places import counted
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.summary import prior_lines
from copulahmm_jax.model.advancing import describe_paces
from copulahmm_jax.model.classes import describe_classes
from copulahmm_jax.parameters.part import map_parameters
from copulahmm_jax.plot import style
from copulahmm_jax.plot.fitted import Fitted
from copulahmm_jax.plot.scatter import FEW_STATES
from copulahmm_jax.reports.blocks import Block, Cell, Code, Text, decimals, exact, image, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PACKAGES = ("copulahmm_jax", "jax", "jaxlib", "equinox", "optax", "numpy", "scipy", "matplotlib")
# The example subject's follow-up is no longer than this quantile of all.
_LONG = 0.9


def model(fit: Fit) -> Iterator[Block]:
    """Yield the section on the model's structure and criteria."""
    whole, hmm, states = fit.model, fit.model.template, fit.model.n_states
    ends = [endpoint.column for endpoint in hmm.endpoints]
    moves = "at any time" if hmm.transitions.is_timed else "once from one visit to the next"
    yield Text(
        f"A hidden Markov model with {counted(states, 'hidden state')}"
        + f" and the endpoint{'s' * (len(ends) > 1)} {', '.join(ends)}" * bool(ends)
        + f". The chain can move {moves}."
        + " How likely it is to move depends on how long it has stayed."
        * hmm.transitions.counts_ages
        + " It starts in its stationary distribution." * isinstance(hmm.stored_initial, Stationary)
        + f" The covariates are {', '.join(whole.predictors)}." * bool(whole.predictors)
        + "".join(f" {line}." for line in describe_classes(whole))
        + "".join(f" {line}." for line in describe_paces(hmm))
    )
    criteria = [decimals(value) for value in (fit.aic, fit.bic, fit.icl)]
    sizes = [exact(round(size, 1)) for size in (fit.effective_parameters, fit.n)]
    yield table(
        "Fit",
        ["Log-likelihood", "Parameters", "Visits", "AIC", "BIC", "ICL"],
        [[decimals(fit.log_likelihood, 3), *sizes, *criteria]],
        "The criteria are smaller for a better model. BIC and ICL count the visits."
        + " Under sampling weights, that is their effective number." * (fit.weight_scale != 1),
    )
    structure = map_parameters(lambda parameter: parameter.reset(), whole)
    if hmm.emission.n_factors:
        yield Code(
            "What the states emit, with any fixed values", repr(structure.template.emission), True
        )
    yield Code("All its parts", repr(structure), is_folded=True)
    yield Code("The fit as text", fit.summary(), is_folded=True)


def selection(choice: Selection, fit: Fit) -> Iterator[Block]:
    """Yield the section on the candidates that the fit was chosen from."""
    criterion, rows = choice.criterion.upper(), []
    titles = {"log_likelihood": "Log-likelihood", "aic": "AIC", "bic": "BIC", "icl": "ICL"}
    titles |= {"cv": "CV", "delta": f"Δ {criterion}", "delta_error": "Its standard error"}
    titles = {key: title for key, title in titles.items() if key in choice.table}
    counts = {"n_states": "States"} | (
        {"n_classes": "Classes"} if "n_classes" in choice.table else {}
    )
    yield Text(
        f"Of {len(choice.table)} candidates, {criterion} chooses the one named "
        f"{_name(choice.best_name)}. BIC and ICL count the {choice.n}."
        + " CV is minus twice the log-likelihood of held-out subjects."
        * ("cv" in titles)
    )
    if fit is not choice.best:
        yield Text("This report is about another fit than the chosen one.", is_warning=True)
    yield image(f"The candidates by {criterion}", "", lambda: plot.selection(choice))
    for name, row in zip(choice.table.index, choice.table.to_dict("records"), strict=True):
        status = "failed" if row["error"] else "converged" if row["converged"] else "NOT CONVERGED"
        warned = counted(row["warnings"], "warning") * bool(row["warnings"])
        figures = [decimals(row[key]) for key in titles]
        sizes = [*(exact(row[key]) for key in counts), exact(round(row["n_parameters"], 1))]
        label = Cell(_name(name), "chosen" * (name == choice.best_name))
        rows.append([label, *sizes, *figures, Cell(status, warned)])
    header = ["Candidate", *counts.values(), "Parameters", *titles.values(), ""]
    yield table("Candidates", header, rows, is_folded=len(rows) > 15)
    for name, error in zip(choice.table.index, choice.table["error"].tolist(), strict=True):
        if error:
            yield Text(f"{_name(name)} failed: {error}", is_warning=True)


def _name(candidate: Hashable) -> str:
    return ", ".join(map(str, candidate)) if isinstance(candidate, tuple) else str(candidate)


def figures(
    fitted: Fitted, labels: Mapping[str, str], subjects: Sequence[Hashable]
) -> Iterator[Block]:
    """Yield the figures of the margins, paths and timelines."""
    if not fitted.has_one_emission:
        yield Text("Each class has its own emission, so no fitted distributions are drawn.")
    if variables := fitted.measured if fitted.has_one_emission else []:
        yield image(
            "Each column against its fitted distribution",
            "Each state's part is weighted by its share of the visits, so the parts add up to the "
            "whole." + f" These are the first {style.MAX_PANELS} of {len(variables)} columns."
            * (len(variables) > style.MAX_PANELS),
            lambda: plot.margins(fitted, labels=labels),
        )  # fmt: skip
    if len(numeric := [variable.name for variable in variables if not variable.levels]) > 1:
        x, y = numeric[:2]
        by = next((v.name for v in variables if v.is_gate and len(v.levels) <= 3), None)
        yield image(
            f"{labels.get(y, y)} against {labels.get(x, x)}",
            "A dot is a visit, in the colour of its state on the most probable path. A contour "
            "holds half of a state's fitted distribution"
            + (", or 90% if dashed." if fitted.model.n_states <= FEW_STATES else "."),
            lambda: plot.scatter(fitted, x, y, by=by, labels=labels),
        )
    if fitted.panel.n_subjects > 1:
        yield image(
            "The cohort's most probable paths",
            "One line a subject, sorted by how and when follow-up ends.",
            lambda: plot.paths(fitted, labels=labels),
        )
    for subject in subjects or [None]:
        yield _timeline(fitted, subject, labels)


def _timeline(fitted: Fitted, subject: Hashable | None, labels: Mapping[str, str]) -> Block:
    """Return the timeline of `subject`, or for None that of an example who is not named."""
    panel, caption = fitted.panel, "One subject" if subject is None else f"Subject {subject}"
    # An example should show moves between states, and not be among the longest.
    moves = np.bincount(panel.subject, np.diff(fitted.path, prepend=0) != 0)
    moves -= fitted.path[panel.starts] != np.r_[0, fitted.path[panel.starts[1:] - 1]]
    is_short = panel.lengths <= np.quantile(panel.lengths, _LONG)
    example = np.lexsort((panel.lengths, np.minimum(moves, 3), is_short))[-1]

    def draw() -> "Figure":
        chosen = panel.ids[example] if subject is None else subject
        figure = plot.timeline(fitted, subject=chosen, labels=labels)
        figure.axes[0].set_title("")
        return figure

    note = "Its measurements, over each" if fitted.variables else "Each"
    note += " state's probability given all of its visits."
    if subject is None and panel.n_subjects > 1:
        note += " It was picked for its changes of state, and need not be typical."
    return image(caption, note, draw)


def versions(fit: Fit) -> Iterator[Block]:
    """Yield the table of library versions and of the fit's options."""
    precision = jax.dtypes.canonicalize_dtype(float).name
    rows = [[name, version(name)] for name in _PACKAGES]
    rows += [["Python", platform.python_version()], ["Arithmetic", precision]]
    if (settings := fit.settings) is not None:
        rows += [[name, str(getattr(settings, name))] for name in ("seed", "tol", "max_iter")]
        rows.append(
            ["penalty", "where needed" if settings.penalty is None else str(settings.penalty)]
        )
    rows += [line.split(": ", 1) for line in prior_lines(fit.model)]
    if settings is not None and settings.prior is not None:
        rows.append(["Prior on the model", f"the function {settings.prior.name}"])
    yield table("Software, and the options of the fit", [], rows)
