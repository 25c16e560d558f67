"""A fit as one HTML page."""

import datetime
import os
import warnings
from collections.abc import Hashable, Mapping, Sequence

from copulahmm_jax.analysis.goodness import GoodnessOfFit
from copulahmm_jax.analysis.selection import Selection
from copulahmm_jax.analysis.uncertainty import check_method
from copulahmm_jax.analysis.validation import Validation
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.result import Fit, Method
from copulahmm_jax.plot.fitted import Fitted
from copulahmm_jax.reports import sections
from copulahmm_jax.reports.blocks import Block
from copulahmm_jax.reports.checks import checks
from copulahmm_jax.reports.cohort import describe
from copulahmm_jax.reports.effects import effects
from copulahmm_jax.reports.estimates import estimates, intervals_text
from copulahmm_jax.reports.moves import moves
from copulahmm_jax.reports.parameters import all_entries
from copulahmm_jax.reports.risks import risks
from copulahmm_jax.reports.states import states
from copulahmm_jax.reports.study import Study
from copulahmm_jax.storage.files import whole_file

MAX_TIMELINES = 20


def report(
    fit: Fit | Selection,
    path: str | os.PathLike[str],
    selection: Selection | None = None,
    *,
    title: str = "Hidden Markov model",
    labels: Mapping[str, str] | None = None,
    subjects: Sequence[Hashable] = (),
    intervals: Method | None = "auto",
    goodness_of_fit: GoodnessOfFit | None = None,
    validation: Validation | bool = True,
) -> None:
    """Write one HTML page with a summary, the states, moves, effects, validation and checks.

    The page needs no other file, no network and no script. It is written whole or not at all.

    Args:
        fit: A fit, or a selection, for its best fit. A loaded fit needs `fit.with_data(panel)`.
        path: The file to write.
        selection: The search that the fit came from.
        title: The page's heading.
        labels: What to write in place of a column's name. A time column's may state its unit, as
            `{"futime": "days"}` does.
        subjects: Up to 20 ids, each of which gets a timeline. By default one subject does, and the
            page shows no id.
        intervals: The method of `fit.parameters`, or None for estimates alone.
        goodness_of_fit: The result of that function, to show among the checks.
        validation: The result of `validate`, or False for none. By default the risks of any
            endpoints are scored on the fit's own subjects.
    """
    import jinja2

    if isinstance(fit, Selection):
        fit, selection = fit.best, fit
    if not isinstance(fit, Fit) or not isinstance(selection, Selection | None):
        raise ModelError("report() takes the result of fit() or select(), and then a file's name.")
    if not isinstance(validation, Validation | bool):
        raise ModelError(
            f"validation must be the result of validate(), True or False: {validation!r:.80}."
        )
    if intervals is not None:
        check_method(intervals, "intervals")
    # A profile of every point of a band would take far longer than all the rest.
    bands = "auto" if intervals in (None, "profile") else intervals
    fitted = Fitted(fit.model, fit.own_data(), None if intervals is None else fit, bands)
    study = Study(fit, fitted, labels or {}, intervals)
    subjects = [subjects] if isinstance(subjects, str | int) else list(subjects)
    if len(subjects) > MAX_TIMELINES:
        raise ModelError(f"A report has room for {MAX_TIMELINES} subjects, not {len(subjects)}.")
    if subjects:
        fitted.panel.subset(subjects)  # An unknown id is refused before the slow part.
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("copulahmm_jax.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # The file is opened first, so that a bad path fails before the slow part.
    with whole_file(path) as draft, warnings.catch_warnings():
        # The page marks these in place, and each summary would warn again.
        warnings.filterwarnings("ignore", "The data do not identify")
        contents = _contents(study, selection, subjects, goodness_of_fit, validation)
        page = environment.get_template("report.html").render(
            title=title,
            fit=fit,
            intervals=intervals_text(study),
            contents=contents,
            date=datetime.date.today(),
        )
        draft.write_text(page, "utf-8", "replace")


def _contents(
    study: Study,
    selection: Selection | None,
    subjects: Sequence[Hashable],
    test: GoodnessOfFit | None,
    validation: Validation | bool,
) -> dict[str, list[Block]]:
    """Return the blocks of each section that has any."""
    fit, entries = study.fit, all_entries(study)
    contents = {
        "Data": describe(study),
        "States": [*states(study), *sections.figures(study.fitted, study.labels, subjects)],
        "Moves": moves(study, entries),
        "Effects": effects(study),
        "Validation": risks(study, validation),
        "Checks": checks(study, test),
        "Estimates": estimates(study, entries),
        "Model": sections.model(fit),
        "Selection": [] if selection is None else sections.selection(selection, fit),
        "Versions": sections.versions(fit),
    }
    return {name: listed for name, blocks in contents.items() if (listed := [*blocks])}
