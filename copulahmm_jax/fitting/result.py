"""What `fit` returns."""

import functools
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from copulahmm_jax.data.held_back import whole_of
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import counted
from copulahmm_jax.data.provenance import Precedent, ReadingRecord
from copulahmm_jax.data.visits import ROLES, panel_with_roles, read_with_roles
from copulahmm_jax.engine.maximisation import rounding_noise
from copulahmm_jax.engine.prepared import Data, Prepared, panel_of, prepare
from copulahmm_jax.errors import DataError, Message, ModelError
from copulahmm_jax.fitting.codes import coded_columns
from copulahmm_jax.fitting.multistart import agree
from copulahmm_jax.fitting.priors import with_function_again
from copulahmm_jax.fitting.ranges import Ranges, is_far_outside, ranges_of
from copulahmm_jax.fitting.run import Settings
from copulahmm_jax.fitting.summary import Summary
from copulahmm_jax.model.advancing import describe_paces
from copulahmm_jax.model.classes import LatentClasses, describe_classes
from copulahmm_jax.model.covariates import at_baseline_words
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.lags import describe_leading_rows
from copulahmm_jax.model.points import changed_boxes_note

if TYPE_CHECKING:
    import pandas as pd

    from copulahmm_jax.analysis.delta import Delta
    from copulahmm_jax.analysis.intervals import Intervals
    from copulahmm_jax.analysis.resampling import Bootstrap

Method = Literal["auto", "delta", "robust", "profile", "bootstrap"]
Cell = float | int | bool | str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit:
    """A fitted model and the record of its fit. All criteria are smaller-is-better."""

    model: HMM
    log_likelihood: float
    """The log-likelihood of `model`, without any penalty."""
    n: float
    """The number of living visits that are not wholly blank, by weight times `weight_scale`."""
    n_subjects: float
    """The number of subjects, by weight times `weight_scale`."""
    weight_scale: float = 1.0
    """1, unless some weight is not whole. They are then sampling weights, which this factor,
    Σw / Σw², scales to the effective number of subjects in criteria and intervals."""
    converged: bool
    """Whether the chosen start met `tol`. If not, `warnings` says why."""
    passes: int
    """The number of passes over the data, of all starts together."""
    warnings: list[str]
    """States that are empty or collapsed, and other reasons to distrust the fit."""
    solver: str
    """The name of the solver's class."""
    visits: list[float]
    """The expected number of rows in each state."""
    trace_columns: dict[str, list[Cell]]
    restart_columns: dict[str, list[Cell]]
    spline_columns: dict[str, list[Cell]] | None = None
    data: Prepared | None = None
    """The prepared data, or None if the fit was loaded from a file, which holds no patient data."""
    settings: Settings | None = None
    """The options of `fit`. A file holds only `penalty`."""
    pseudo_rows: list[Float[np.ndarray, " states"]] | None = None
    """For each factor, the penalty under which the model is a maximum."""
    roles: dict[str, str] | None = None
    """The names of the data's id, time and other such columns, as in `Panel.roles`."""
    reading: ReadingRecord | None = None
    """The options with which the data were read, as in `Panel.reading`. `read_panel` uses them."""
    ranges: Ranges | None = None
    """The range of each numeric measurement and covariate in the data, rounded outwards. It is
    None for a file from a version that kept none, and for data that span hosts."""
    viterbi_log_joint: Callable[[], float]
    """Returns log p(data, Viterbi paths). It compiles the decoder, so only `icl` calls it."""

    @property
    def n_parameters(self) -> int:
        """The number of free parameters. Zeros, ties and fixed values are not counted."""
        return self.model.n_parameters

    @property
    def effective_parameters(self) -> float:
        """`n_parameters`, less what the penalties of any splines take away."""
        columns = self.spline_columns or {}
        sizes = (columns.get(name, []) for name in ("n_parameters", "effective_parameters"))
        return self.n_parameters - sum(float(n) - float(m) for n, m in zip(*sizes, strict=True))

    @property
    def splines(self) -> "pd.DataFrame":
        """Each curve of an `s(x)`, with its penalty's weight and its effective parameters."""
        if self.spline_columns is None:
            raise ModelError('This model has no penalised spline. Write one as linear("s(age)").')
        return _table(self.spline_columns, "spline")

    @property
    def aic(self) -> float:
        """Akaike's criterion, 2 `effective_parameters` - 2 `log_likelihood`."""
        return 2 * self.effective_parameters - 2 * self.weight_scale * self.log_likelihood

    @property
    def bic(self) -> float:
        """The Bayesian criterion, log(`n`) `effective_parameters` - 2 `log_likelihood`."""
        penalty = math.log(self.n) * self.effective_parameters
        return penalty - 2 * self.weight_scale * self.log_likelihood

    @functools.cached_property
    def icl(self) -> float:
        """The integrated completed likelihood, `bic` - 2 log p(Viterbi paths | data)."""
        return self.bic - 2 * self.weight_scale * (self.viterbi_log_joint() - self.log_likelihood)

    @property
    def history(self) -> Float[np.ndarray, " steps"]:
        """The chosen start's objective, step by step, since the penalty in force last changed."""
        return np.array(self.trace_columns["objective"])

    @property
    def trace(self) -> "pd.DataFrame":
        """`history` with the passes and seconds that the chosen start had used."""
        return _table(self.trace_columns, "iteration")

    @property
    def restarts(self) -> "pd.DataFrame":
        """How every start ended. A "dropped" one fell behind; a "failed" one has an `error`."""
        return _table(self.restart_columns, "start")

    @property
    def n_agreeing(self) -> int:
        """The number of starts that reached the chosen maximum, the chosen start among them."""
        objectives = np.array(self.restart_columns.get("objective", []), float)
        return int(
            agree(self.weight_scale * objectives, self.weight_scale * self.history[-1]).sum()
        )

    def out_of_range(self, data: Data) -> "pd.DataFrame":
        """Return whether each cell lies far outside `ranges`, in the row order of the table.

        Such a value is beyond an end by over a quarter of the range. Below a positive range, a
        quarter on the log scale is enough. It may be in other units, or be an extrapolation.
        """
        import pandas as pd

        if self.ranges is None:
            raise ModelError(
                "This fit does not hold the ranges of its data. Give the data back with "
                "fit.with_data(panel)."
            )
        panel = whole_of(panel_of(data))
        columns = filter(panel.has_column, self.ranges)
        marks = {name: is_far_outside(panel.parsed(name), *self.ranges[name]) for name in columns}
        return pd.DataFrame(
            marks, pd.RangeIndex(panel.n_rows) if panel.index is None else panel.index
        )

    def summary(self) -> str:
        """Return the criteria, every estimate and any warnings, as text."""
        return self._summary().text()

    def parameters(self, method: Method = "auto", *, level: float = 0.95) -> "pd.DataFrame":
        """Return every estimate in natural units, with its standard error and interval.

        The columns are `name`, `estimate`, `std_error`, `lower`, `upper`, `boundary`,
        `identified` and `method`, which says how each interval was found.

        Args:
            method: "auto" takes the cheapest of the others that is valid for this fit. "delta" is
                the observed information, and "profile" the profile likelihood; both trust the
                model. "robust" is the sandwich by subject, and "bootstrap" is short for
                `bootstrap(fit).parameters()`. An estimate on a boundary is always profiled.
            level: The intervals' confidence.
        """
        from copulahmm_jax.analysis.uncertainty import estimate

        return estimate(self, None, method, level, None)

    def estimate(
        self,
        function: Callable[[HMM], object],
        method: Method = "auto",
        *,
        level: float = 0.95,
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> "pd.DataFrame":
        """Return the table of `parameters` for anything that `function` computes from the model.

        Args:
            function: Returns a number, an array, a table or a dict of them. It may use NumPy.
            method: As in `parameters`.
            level: The intervals' confidence.
            bounds: The range that intervals keep to, such as (0, 1) or (0, np.inf). By
                default it is inferred from the function's values on other models.
        """
        from copulahmm_jax.analysis.uncertainty import estimate

        if not callable(function):
            raise ModelError(f"Expected a function of the model, but got {function!r}.")
        return estimate(self, function, method, level, bounds)

    def read_panel(
        self, path: str | os.PathLike[str], *, columns: Iterable[str] | None = None, **options: Any
    ) -> Panel:
        """Return the panel in a file, read as the data of this fit were.

        The id and time columns and the meaning of cells, such as `missing`, are those of the fit.
        So are its other roles and its `follow_up`, if the file has their columns. Its encoding,
        sheet, decimal mark and date order settle only what the file leaves open.

        Args:
            path: A file with one row a visit.
            columns: The other columns to read; by default, all.
            options: Those of the function `read_panel`, or `death`, `end` and `carry_forward`, in
                place of the fit's. A role that is None has no column.
        """
        roles = {role: options.pop(role) for role in ROLES if role in options}
        precedent = Precedent(self.roles or {}, self.reading or {}, coded_columns(self.model))
        return panel_with_roles(*read_with_roles(path, roles, columns, precedent, **options))[0]

    def with_data(self, data: Data, prior: Callable[[HMM], object] | None = None) -> "Fit":
        """Return a loaded fit with the data that it was made on, which standard errors need.

        A fit that was made under a `prior` function needs that too, since a file holds no code.
        """
        prepared = prepare(self.model, data)
        value = float(prepared.objective.e_step(self.model).log_likelihood)
        if not abs(value - self.log_likelihood) < 1e-3 + 10 * rounding_noise(value):
            raise DataError(
                f"These are not the data of this fit: their log-likelihood is {value:,.3f}, and "
                f"its own is {self.log_likelihood:,.3f}. "
                + Message(
                    "Give the same rows, read in the same way, as fit.read_panel(path) does.",
                    "Give --fitted-to the very table that fit read.",
                )
                + " Or fit again."
                + changed_boxes_note(self.model)
            )
        prepared, settings = with_function_again(self, prepared, prior)
        ranges = self.ranges or ranges_of(self.model, prepared)
        return replace(self, data=prepared, settings=settings, ranges=ranges)

    def own_data(self) -> Prepared:
        """Return `data`, or raise an error that says how to give them back to a loaded fit."""
        if self.data is None:
            raise DataError(
                "This fit was loaded from a file, which holds no patient data. Give them back "
                "with fit.with_data(panel)."
            )
        return self.data

    @functools.cached_property
    def information(self) -> "Delta | str":
        """The observed information behind the delta method, or why this fit has none."""
        from copulahmm_jax.analysis.uncertainty import delta_method

        return delta_method(self)

    @functools.cached_property
    def intervals(self) -> "Intervals":
        """The methods that rest on `information`, with the checks by which "auto" chooses."""
        from copulahmm_jax.analysis.uncertainty import intervals_of

        return intervals_of(self)

    @functools.cached_property
    def default_bootstrap(self) -> "Bootstrap":
        """The replicates behind `method="bootstrap"`, which are drawn once."""
        from copulahmm_jax.analysis.resampling import bootstrap, default_kind

        return bootstrap(self, kind=default_kind(self))

    def __getstate__(self) -> dict[str, object]:
        """Leave out the cached curvature, which a copy computes again when it is needed."""
        return {k: v for k, v in vars(self).items() if k not in ("information", "intervals")}

    def _summary(self) -> Summary:
        model, starts = self.model, len(self.restart_columns["status"])
        ends = "".join(f" and {endpoint.column!r}" for endpoint in model.endpoints)
        found = (
            f"{self.n_agreeing} of {starts} starts reached this maximum"
            if starts > 1
            else "1 start"
        )
        effective = f", {self.effective_parameters:.1f} in effect" * bool(self.spline_columns)
        heading = [
            f"HMM with {counted(model.n_states, 'hidden state')}{ends}: "
            f"{counted(round(self.n_subjects), 'subject')}, {counted(round(self.n), 'visit')}"
            + " in effect, under sampling weights"
            * (self.weight_scale != 1),
            f"Log-likelihood {self.log_likelihood:,.3f} with "
            f"{counted(self.n_parameters, 'parameter')}{effective}; "
            f"AIC {self.aic:,.1f}, BIC {self.bic:,.1f}",
            f"{self.solver} {'converged' if self.converged else 'NOT CONVERGED'}; "
            f"{found}, {self.passes:,} passes over the data",
        ]
        heading += describe_classes(model)
        if self.settings is not None and self.settings.prior is not None:
            heading.append(f"Prior on the model: the function {self.settings.prior.name}")
        if model.predictors:
            heading.append(
                f"Estimates are {at_baseline_words(model)}; coefficients are on the unconstrained "
                "scale"
            )
        if model.n_effects:
            heading.append("Estimates are for a typical subject, whose random effects are 0")
        heading += describe_paces(model)
        heading += describe_leading_rows(model, self.data and self.data.source.panel)
        return Summary.of(heading, model, self.visits, self.warnings, self.spline_columns)

    def _repr_html_(self) -> str:
        return self._summary().html()

    def __repr__(self) -> str:
        model = self.model
        classes = f"n_classes={model.n_classes}, " if isinstance(model, LatentClasses) else ""
        return (
            f"Fit(n_states={model.n_states}, {classes}log_likelihood={self.log_likelihood:.3f}, "
            f"bic={self.bic:.1f}, converged={self.converged}, warnings={len(self.warnings)})"
        )


def _table(columns: dict[str, list[Cell]], index: str) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(columns).rename_axis(index)
