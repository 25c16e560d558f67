"""How well a model's risks, forecast from landmarks, foretell the endpoints that followed."""

import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray
from numpy.typing import ArrayLike

from copulahmm_jax.analysis import scores
from copulahmm_jax.analysis.cross_validation import assign_folds, fold_models
from copulahmm_jax.analysis.delta import critical_value
from copulahmm_jax.analysis.first_passage import read_horizons
from copulahmm_jax.analysis.forecasting import (
    check_has_time,
    check_reads_states,
    models_of,
)
from copulahmm_jax.analysis.outcomes import Outcomes
from copulahmm_jax.analysis.posterior import Posterior
from copulahmm_jax.analysis.prognosis import Prognosis
from copulahmm_jax.analysis.replicates import copies_of
from copulahmm_jax.analysis.uncertainty import check_level
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import show, show_some
from copulahmm_jax.data.times import TimeLike, read_time
from copulahmm_jax.engine.prepared import Data, check_one_host, for_fitting, panel_of
from copulahmm_jax.errors import DataError, Message, ModelError
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.run import settings_seed
from copulahmm_jax.model.hmm import HMM, check_model
from copulahmm_jax.model.lags import check_chain_has_no_lags, scored_rows
from copulahmm_jax.model.open_gaps import censoring_open_gaps
from copulahmm_jax.model.tracing import check_not_traced
from copulahmm_jax.parameters.part import parameters_of

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from copulahmm_jax.plot.style import Labels, Panels

Horizons = Float[np.ndarray, " horizons"]
Risks = Float[np.ndarray, "endpoints subjects horizons"]
Row = dict[str, object]
# By default a calibration group has about this many subjects or more, and there are 2 to 10.
_GROUP_SIZE = 50
_FROM_FIRST_ROW = Message("from_first_row=True", "--from-first-row")


@dataclass(frozen=True, eq=False, repr=False)
class Validation:
    """The result of `validate`."""

    table: "pd.DataFrame"
    """The scores and their intervals, with a row for each landmark, horizon and endpoint."""
    calibration: "pd.DataFrame"
    """The `observed` and `expected` risk in groups of subjects, from the lowest forecast up."""
    risks: "pd.DataFrame"
    """The forecast for each subject at risk, beside the `time` to its `outcome`."""
    level: float
    _risk_sets: Sequence["_RiskSet"] = ()

    def against(self, other: "pd.DataFrame") -> "pd.DataFrame":
        """Return the AUC and Brier score beside those of other risks for the same subjects.

        There is a row for each landmark, horizon, endpoint and `score`. Its `difference` is `own`
        less `other`, with a Wald interval that allows for the two sharing their subjects.

        Args:
            other: A copy of `risks`, in which the columns `risk_...` hold another model's.
        """
        import pandas as pd

        endpoints = list(dict.fromkeys(self.table["endpoint"]))
        both = np.stack([_risks_in(table, self.risks, endpoints) for table in (self.risks, other)])
        horizons, z, rows = np.unique(self.table["horizon"]), critical_value(self.level), []
        ends = np.cumsum([len(each.subjects) * len(horizons) for each in self._risk_sets])
        for risk_set, risks in zip(self._risk_sets, np.split(both, ends[:-1], 1), strict=True):
            reached = risk_set.outcomes.reached[risk_set.subjects]
            for place, horizon in enumerate(horizons):
                sample = risk_set.sample(horizon)
                for e, name in enumerate(endpoints):
                    pair, is_case = (
                        risks[:, place :: len(horizons), e],
                        sample.has_event & (reached == e),
                    )
                    keys = {"landmark": risk_set.label, "horizon": horizon, "endpoint": name}
                    rows += [keys | row for row in _differences(sample, pair, is_case, z)]
        return pd.DataFrame(rows)

    def plot(self, *, labels: "Labels" = None, ax: "Panels" = None) -> "Figure":
        """Draw the AUC, the Brier score and the calibration of each endpoint."""
        from copulahmm_jax.plot.validation import validation

        return validation(self, labels=labels, ax=ax)

    def __repr__(self) -> str:
        shown = [name for name in self.table if not name.endswith(("_lower", "_upper"))]
        return self.table[shown].to_string(index=False, float_format="%.4g")


def validate(
    fit: HMM | Fit | Posterior,
    data: Data,
    landmarks: "TimeLike | Iterable[TimeLike]",
    horizons: ArrayLike,
    *,
    from_first_row: bool = False,
    folds: "int | ArrayLike | pd.Series | Mapping[Hashable, Hashable] | None" = None,
    groups: int | None = None,
    level: float = 0.95,
    seed: int | PRNGKeyArray = 0,
    **fit_options: Any,
) -> Validation:
    """Score the forecast risk of each endpoint by its AUC, Brier score and calibration.

    At each landmark, the subjects who are still followed get a forecast from their rows up to then,
    given that they have reached no endpoint. Censoring is weighted for by its Kaplan-Meier
    estimate, and a subject who reaches another endpoint counts as not reaching this one.

    Args:
        fit: A `Fit`, a `Posterior` or a complete model, with `ContinuousTime` or a `clock`.
        data: The subjects, with all their follow-up.
        landmarks: A time or date on the panel's scale, or a list of them.
        horizons: A length of time from the landmark, or a list of them.
        from_first_row: Whether landmarks are lengths of time from each subject's first row.
        folds: For cross-validation, the number of groups of subjects or a label for each, as in
            `select`. Each group is forecast by a fit to the others. A model may then be
            incomplete, and a `Fit` is refitted from its estimates, with its options.
        groups: The number of groups in `calibration`. By default 10, or fewer for under 500
            subjects.
        level: The intervals' confidence.
        seed: A whole number or a JAX key, for the folds, their fits and the draws behind a `clock`.
        fit_options: Those of `fit`, for the folds.
    """
    check_not_traced("validate", fit, data, landmarks, horizons, seed)
    check_one_host(data, "validate()")
    model, panel = fit.model if isinstance(fit, Fit | Posterior) else fit, panel_of(data)
    check_model(model)
    _check_options(fit, folds is not None, groups, fit_options)
    check_level(level)
    check_reads_states(fit, panel)
    model = censoring_open_gaps(model, panel) if folds is None else for_fitting(model, panel)
    if not model.endpoints:
        raise ModelError(
            'validate() needs an endpoint. Name one, as in HMM(..., endpoints="died").'
        )
    check_has_time(model, "validate()")
    check_chain_has_no_lags(model, "validate()")
    panel = scored_rows(model, panel)
    spans, seed = np.unique(read_horizons(horizons, "horizons", False)), settings_seed(seed)
    if spans[0] == 0:
        raise ModelError("horizons count from the landmark, so each must be more than 0.")
    if panel.outlived is not None or panel.has_cut_stays:
        raise DataError(
            "until() has cut off the rows that say how long the survivors were followed, so the "
            "observed risks would be too high. Pass the whole panel, which validate() cuts at "
            "each landmark."
        )
    outcomes = Outcomes.of(model.template, panel)
    risk_sets = [
        _RiskSet.of(panel, outcomes, label, time, from_first_row, spans)
        for label, time in _read_landmarks(
            panel, landmarks, outcomes.has_panel_scale and not from_first_row
        )
    ]

    fold = np.zeros(panel.n_subjects, int)
    if folds is None:
        by_fold = [models_of(fit)]
    else:
        fold = assign_folds(panel, folds, seed, [model])
        options = _options_of(fit) | {"seed": seed} | fit_options
        by_fold = [[trained] for trained in fold_models(model, panel, fold, options)]
    endpoints, tables = [endpoint.column for endpoint in model.endpoints], []
    for risk_set in risk_sets:
        risks = np.empty((len(endpoints), len(risk_set.subjects), len(spans)))
        for number, models in enumerate(by_fold):
            if (chosen := fold[risk_set.subjects] == number).any():
                risks[:, chosen] = risk_set.forecast(models, chosen, spans, seed)
        tables.append(risk_set.tables(risks, endpoints, spans, groups, level))
    return replace(_joined(tables, level), _risk_sets=risk_sets)


def _check_options(
    source: object, has_folds: bool, groups: int | None, fit_options: Mapping[str, object]
) -> None:
    if groups is not None and not (isinstance(groups, int | np.integer) and groups >= 1):
        raise ModelError(f"groups must be a whole number from 1, but is {groups!r}.")
    if fit_options and not has_folds:
        raise ModelError(
            f"validate() has no option {show_some(fit_options)}. It takes those of fit() only "
            "with folds, as in folds=5."
        )
    if has_folds and isinstance(source, Posterior):
        raise ModelError("A Posterior cannot be cross-validated. Pass its Fit, or leave out folds.")
    if has_folds and isinstance(source, Fit):
        if any(parameter.holds_weights for parameter in parameters_of(source.model)):
            raise ModelError(
                "A fitted network remembers the subjects that a fold holds out. With folds, pass "
                "the model as it was before the fit."
            )
        prior = fit_options.get("prior") or _options_of(source).get("prior")
        if getattr(prior, "function", prior) is None and prior is not None:
            raise ModelError(
                "This fit was made under a prior function, which its file does not hold. Give it "
                "again for the folds, as validate(..., prior=function)."
            )


def _options_of(source: object) -> dict[str, Any]:
    """Return the options with which a fit was made, or none for a model."""
    if not isinstance(source, Fit) or source.settings is None:
        return {}
    names = ("solver", "penalty", "tol", "max_iter", "prior")
    return {name: getattr(source.settings, name) for name in names}


def _read_landmarks(
    panel: Panel, landmarks: "TimeLike | Iterable[TimeLike]", may_be_dates: bool
) -> list[tuple[object, float]]:
    """Return each distinct landmark, in order, as the tables show it and as a number."""
    is_list = isinstance(landmarks, Iterable) and getattr(landmarks, "ndim", 1) > 0
    listed: list[Any] = [*landmarks] if is_list and not isinstance(landmarks, str) else [landmarks]  # pyright: ignore
    if not listed:
        raise DataError("`landmarks` is empty. Give a time, or a list of them.")
    times = np.unique([panel.read_time(time, "landmarks") for time in listed])
    are_dates = [read_time(time, "landmarks").are_dates for time in listed]
    if any(are_dates) and not may_be_dates:
        raise DataError(
            "These landmarks count from each subject's first row, as they do under "
            + _FROM_FIRST_ROW
            + " or a clock that disagrees with the panel's times. Give lengths of time, not dates."
        )
    labels = panel.write_times(times) if all(are_dates) else times
    return list(zip(labels, times.tolist(), strict=True))


class _RiskSet(NamedTuple):
    """The subjects who are followed at one landmark, and have reached no endpoint."""

    panel: Panel
    outcomes: Outcomes
    label: object
    subjects: Int[np.ndarray, " at_risk"]
    moments: Float[np.ndarray, " subjects"]
    """The time of the landmark for each subject of the panel."""
    slack: float
    """Times that differ by less are equal, but for rounding errors."""

    @staticmethod
    def of(
        panel: Panel,
        outcomes: Outcomes,
        label: object,
        time: float,
        from_first_row: bool,
        horizons: Horizons,
    ) -> "_RiskSet":
        """Return the risk set, or raise if its outcomes cannot be scored at these horizons."""
        moments = time + outcomes.origins * from_first_row
        slack = 1e-12 * float(abs(outcomes.row_times).max())
        entries, exits = outcomes.entries - moments, outcomes.exits - moments
        subjects = np.flatnonzero((entries <= slack) & (exits > slack))
        if not subjects.size:
            start, end = entries.min() + time, exits.max() + time
            dates = panel.write_times(np.array([start, end]))
            is_dated = outcomes.has_panel_scale and not from_first_row and dates.dtype.kind == "M"
            span = " to ".join(map(str, dates)) if is_dated else f"{start:g} to {end:g}"
            raise DataError(
                f"Nobody is at risk at the landmark {show(label)}. Follow-up runs from {span}. "
                "Give a landmark at which some subjects are followed"
                + (
                    ", or count it from each one's first row with " + _FROM_FIRST_ROW
                    if not from_first_row and np.ptp(outcomes.origins)
                    else ""
                )
                + "."
            )
        risk_set = _RiskSet(panel, outcomes, label, subjects, moments, slack)
        risk_set._check_outcomes(horizons)
        return risk_set

    def _check_outcomes(self, horizons: Horizons) -> None:
        """Raise if it is unknown what had happened by the landmark, or by one of the horizons."""
        outcomes, longest = self.outcomes, horizons[-1]
        if not self.sample(longest).reaches_horizon:
            raise DataError(
                f"Nobody is followed for the horizon {longest:g} from the landmark "
                f"{show(self.label)}. Give a horizon of at most {self.times.max():.10g}, or an "
                "earlier landmark."
            )
        undated = self.subjects[outcomes.is_undated[self.subjects]]
        rows, spans = outcomes.last_rows[undated], np.append(0, horizons)
        first, last = (outcomes.row_times[r] - self.moments[undated] for r in (rows - 1, rows))
        is_cut = spans.searchsorted(first + self.slack) < spans.searchsorted(last - self.slack)
        if is_cut.any():
            problem = (
                "this endpoint came at an unknown time since the row before, and the landmark "
                f"{show(self.label)} or the end of a horizon lies in between. Flag the endpoint on "
                "a row at its own time, or choose landmarks and horizons that fall on visits."
            )
            raise self.panel.error(rows[is_cut], self.panel.state_column, problem)

    @property
    def times(self) -> Float[np.ndarray, " at_risk"]:
        """The time from the landmark to the end of each subject's follow-up."""
        return (self.outcomes.exits - self.moments)[self.subjects]

    def sample(self, horizon: float, among: np.ndarray | slice = slice(None)) -> scores.Sample:
        """Return what is known at a horizon of these subjects, or of some of them."""
        subjects, times = self.subjects[among], self.times[among]
        times = np.where(abs(times - horizon) <= self.slack, horizon, times)
        has_event, copies = self.outcomes.reached[subjects] >= 0, copies_of(self.panel)[subjects]
        return scores.Sample(times, has_event, horizon, self.panel.weight[subjects], copies)

    def forecast(
        self,
        models: Sequence[HMM],
        chosen: Bool[np.ndarray, " at_risk"],
        horizons: Horizons,
        seed: int,
    ) -> Risks:
        """Return the models' mean risks for some subjects, from a panel without later rows."""
        panel, row_times, subjects = self.panel, self.outcomes.row_times, self.subjects[chosen]
        limits = np.full(panel.n_subjects, -np.inf)
        limits[subjects] = self.moments[subjects] + self.slack
        is_past = row_times <= limits[panel.subject]
        # If only some rows are exact, whether the next one is may tell what it records.
        is_watched = panel.exact is not None and panel.exact.sum() == panel.goes_on.sum()
        past = panel.cut(is_past, limits[panel.subject]) if is_watched else panel.keeping(is_past)
        waited = np.maximum(self.moments[subjects] - row_times[is_past][past.lasts], 0)
        ahead = np.empty((len(models[0].state_names), len(subjects), len(horizons)))
        total = np.zeros_like(ahead[models[0].n_states :])
        for model in models:
            prognosis = Prognosis(model, past, None, not model.template.transitions.is_timed)
            prognosis.alive_after(waited)
            prognosis.fill(horizons, seed, ahead)
            total += ahead[model.n_states :]
        return total / len(models)

    def tables(
        self,
        risks: Risks,
        endpoints: list[str],
        horizons: Horizons,
        n_groups: int | None,
        level: float,
    ) -> tuple["pd.DataFrame", ...]:
        """Return this landmark's part of each table of a `Validation`."""
        import pandas as pd

        reached, table, calibration = self.outcomes.reached[self.subjects], [], []
        size = copies_of(self.panel)[self.subjects].sum()
        n_groups = n_groups or int(np.clip(size // _GROUP_SIZE, 2, 10))
        for place, horizon in enumerate(horizons):
            sample = self.sample(horizon)
            for e, (name, risk) in enumerate(zip(endpoints, risks[..., place], strict=True)):
                keys = {"landmark": self.label, "horizon": horizon, "endpoint": name}
                is_case = sample.has_event & (reached == e)
                auc, brier = sample.auc(risk, is_case), sample.mean((is_case - risk) ** 2)
                table.append(keys | _row(sample, risk, is_case, level, auc=auc, brier=brier))
                group = scores.risk_groups(risk, sample.weight, n_groups)
                by_group = np.split(np.argsort(group), np.bincount(group).cumsum()[:-1])
                for number, members in enumerate(by_group):
                    own = self.sample(horizon, members)
                    row = _row(own, risk[members], is_case[members], level)
                    calibration.append(keys | {"group": number} | row)

        n_horizons, by_endpoint = len(horizons), zip(endpoints, risks, strict=True)
        by_subject = {
            "landmark": self.label,
            "horizon": np.tile(horizons, len(reached)),
            **{f"risk_{name}": risk.ravel() for name, risk in by_endpoint},
            "time": self.times.repeat(n_horizons),
            "outcome": pd.Categorical.from_codes(reached.repeat(n_horizons), pd.Index(endpoints)),
        }
        name = self.panel.id_column
        ids = {"id" if name in (None, *by_subject) else name: self.panel.ids[self.subjects]}
        by_subject = {key: values.repeat(n_horizons) for key, values in ids.items()} | by_subject
        return tuple(map(pd.DataFrame, (table, calibration, by_subject)))


def _row(
    sample: scores.Sample,
    risks: scores.BySubject,
    is_case: scores.Mask,
    level: float,
    **found: scores.Score,
) -> Row:
    """Return the counts, these scores, the observed and expected risk, and then all intervals."""
    found |= {"observed": sample.mean(is_case.astype(float)), "expected": sample.plain_mean(risks)}
    row: Row = {"at_risk": sample.weight.sum(), "events": sample.weight[is_case].sum()}
    row |= {name: score.estimate for name, score in found.items()}
    for name, score in found.items():
        row[f"{name}_lower"], row[f"{name}_upper"] = score.interval(level)
    return row


def _risks_in(
    table: "pd.DataFrame", like: "pd.DataFrame", endpoints: list[str]
) -> Float[np.ndarray, "rows endpoints"]:
    """Return a table's risks, or raise unless they are probabilities for the rows of `like`."""
    columns, keys = [f"risk_{name}" for name in endpoints], [*like.columns[:3]]
    if not {*keys, *columns} <= {*getattr(table, "columns", ())} or not np.array_equal(
        table[keys].to_numpy(), like[keys].to_numpy()
    ):
        raise DataError(
            f"against() needs the rows of `.risks` in their order, with the columns "
            f"{[*keys, *columns]}. Start from result.risks.copy()."
        )
    risks = table[columns].to_numpy(float)
    if (rows := np.flatnonzero(~((risks >= 0) & (risks <= 1)).all(1))).size:
        raise DataError(f"Each risk must lie from 0 to 1, but row {rows[0]} has {risks[rows[0]]}.")
    return risks


def _differences(
    sample: scores.Sample, pair: Float[np.ndarray, "2 subjects"], is_case: scores.Mask, z: float
) -> Iterator[Row]:
    """Yield the AUC and the Brier score of two sets of risks, and the intervals of their gaps."""
    errors = (is_case - pair) ** 2
    for score, (own, other), (gap, variance) in (
        (
            "auc",
            [sample.auc(risks, is_case) for risks in pair],
            sample.auc_gain(pair[0], pair[1], is_case),
        ),
        ("brier", [*map(sample.mean, errors)], sample.mean(errors[0] - errors[1])[:2]),
    ):
        row = {"score": score, "own": own.estimate, "other": other.estimate, "difference": gap}
        yield row | {"lower": gap - z * variance**0.5, "upper": gap + z * variance**0.5}


def _joined(by_landmark: list[tuple["pd.DataFrame", ...]], level: float) -> Validation:
    """Return the tables of all landmarks, with a warning that names any AUC that is undefined."""
    import pandas as pd

    table, calibration, risks = (
        pd.concat(parts, ignore_index=True) for parts in zip(*by_landmark, strict=True)
    )
    if len(undefined := table[table["auc"].isna()]):
        first = undefined.iloc[0]
        warnings.warn(
            f"{'Everybody' if first.events else 'Nobody'} reaches {first.endpoint!r} within "
            f"{first.horizon:g} of the landmark {show(first.landmark)}, so its AUC is NaN"
            + f", as in {len(undefined) - 1} more of the rows" * (len(undefined) > 1)
            + ". Choose another horizon to get one.",
            stacklevel=3,
        )
    return Validation(table, calibration, risks, level)
