"""The options, in the groups that `--help` shows. Their docstrings are the help."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter, validators

ROLES, EMISSIONS, CHAIN, COVARIATES, SUBJECTS, SEARCH, FORECASTS, SCORING, READING, OUTPUT = (
    Group(title, sort_key=place)
    for place, title in enumerate(
        [
            "Columns with a role",
            "Measured columns",
            "States and endpoints",
            "Covariates",
            "Differences between subjects",
            "Search",
            "Forecasts",
            "Scoring",
            "Reading the file",
            "Output",
        ]
    )
)


def _finite(_: object, value: float | None) -> None:
    if value is not None and not math.isfinite(value):
        raise ValueError("Must be a finite number.")


Seed = Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**31))]
_POSITIVE = Parameter(validator=(_finite, validators.Number(gt=0)))
_NOT_NEGATIVE = Parameter(validator=(_finite, validators.Number(gte=0)))
Quiet = Annotated[bool, Parameter(group=OUTPUT, help="Print only warnings and errors.")]
NoCache = Annotated[
    bool,
    Parameter(
        group=OUTPUT,
        env_var="COPULAHMM_NO_CACHE",
        help="Keep no compiled code in your cache folder, and compile afresh.",
    ),
]


def _as(form: str) -> Parameter:
    return Parameter(metavar=form)


Column = Annotated[str | None, _as("COLUMN")]
Columns = Annotated[tuple[str, ...], _as("COLUMN")]
Formula = Annotated[str | None, _as("FORMULA")]


@Parameter(name="*", group=ROLES)
@dataclass(frozen=True, kw_only=True)
class Keys:
    id: Column = None
    """The subjects. Without it the file is one sequence."""
    time: Column = None
    """Numbers or dates, which count in days. Without it each subject's rows are in order."""
    known_state: Column = None
    """Known states, counting from 0 and blank where unknown."""
    censored: Column = None
    """Yes on a closing row: alive then, with nothing later known. It is found in a table that
    episodes wrote, unless you give ''."""
    death: Column = None
    """Times of death, which need --end, or yes where a visit ended in death. It adds the endpoint
    died."""
    end: Annotated[str | None, _as("DATE|COLUMN")] = None
    """The time until which deaths were recorded, such as 2021-12-31."""
    exact: Annotated[str | None, _as("COLUMN|all")] = None
    """In continuous time, yes where the state before lasted until this row's time, so that a move
    is at exactly that time. all says so of every row."""
    carry_forward: Columns = ()
    """A blank of this covariate takes the subject's last value; repeat it for each."""

    @property
    def keywords(self) -> dict[str, Any]:
        """The given roles as keywords of `Panel.from_frame` and `follow_up`. '' declines one."""
        given = {
            role.removeprefix("known_"): name or (False if role == "censored" else None)
            for role, name in vars(self).items()
            if name not in (None, ())
        }
        if self.carry_forward:
            given["carry_forward"] = [*filter(None, self.carry_forward)]
        return given | {"exact": True} if self.exact == "all" else given


@Parameter(name="*", group=ROLES)
@dataclass(frozen=True, kw_only=True)
class Roles(Keys):
    weight: Column = None
    """One positive weight for each subject."""
    given: Column = None
    """Yes on a subject's leading rows that are conditioned on and not scored."""


@Parameter(name="*", group=EMISSIONS)
@dataclass(frozen=True, kw_only=True)
class Measures:
    margin: Annotated[tuple[str, ...], _as("COLUMN=FAMILY")] = ()
    """A column to model; repeat it for each. FAMILY is normal, lognormal, exponential, gamma,
    weibull, student-t, beta, bernoulli, categorical, ordinal, poisson or negative-binomial."""
    rounded: Annotated[tuple[str, ...], _as("COLUMN[=STEP:HOW]")] = ()
    """Its values stand for intervals: stay, stay=up or stay=0.5:down. By default they are the
    nearest whole numbers."""
    zero_inflated: Columns = ()
    """It has a probability of its own of being exactly 0."""
    right_censored: Annotated[tuple[str, ...], _as("COLUMN=FLAG")] = ()
    """Where the column FLAG says yes, the true value is larger."""
    left_censored: Annotated[tuple[str, ...], _as("COLUMN=FLAG")] = ()
    """Where the column FLAG says yes, the true value is no larger."""
    levels: Annotated[tuple[str, ...], _as("COLUMN=A,B,C")] = ()
    """The levels of a categorical or ordinal column or the gate, in order. By default, those in the
    file."""
    copula: Annotated[tuple[str, ...], _as("NAMES")] = ()
    """Joins the margins: gaussian, student-t, clayton, gumbel, frank, joe or none (the default).
    List several, as in none,gaussian, to choose among them."""
    flip: Columns = ()
    """Turn the copula over along this column, for negative dependence or the other tail."""
    independent: Columns = ()
    """Keep this column out of the copula or the structure."""
    structure: Annotated[tuple[str, ...], _as("NAMES")] = ()
    """Make the normal columns one Gaussian with a CDGMM covariance: EEA, VVA, VEA, EVA, VVI, VEI,
    EVI or EEI. List several, or all, to choose among them."""
    bands: Annotated[int | None, _NOT_NEGATIVE] = None
    """Under a structure, how many earlier columns each one depends on."""
    gate: Column = None
    """Each level of this column, such as intensive care, gets margins and a copula of its own."""
    missingness: Annotated[str | None, _as("BY[:TIME]")] = None
    """Let blanks inform on the state. BY is state or column; TIME is constant, visit or linear."""


@Parameter(name="*", group=CHAIN)
@dataclass(frozen=True, kw_only=True)
class Chain:
    states: Annotated[str | None, _as("N[:M]")] = None
    """The number of hidden states, or an inclusive range to choose from. By default 1:4."""
    endpoint: Columns = ()
    """An absorbing state, such as death. A row with yes is the entry, and not a visit. The death
    rows of episodes and --death need no option."""
    after_visit: Columns = ()
    """An absorbing state whose yes says how a measured visit ended, as in a discharge record."""
    at_entry: Columns = ()
    """A measured column that an endpoint's row holds too, beside gap. It gets a margin of its own
    there."""
    moves: Annotated[str, _as("WHICH")] = "any"
    """The hidden states that one may lead to: any, forward (any higher one), adjacent or next. Or
    all moves by name, as in '0->1,1->0,*->died'."""
    continuous_time: bool = False
    """Move at any time, by rates per unit of the time column, and not by one step a row."""
    cuts: Annotated[str | None, _as("T,U")] = None
    """In continuous time, the times or dates at which all rates change."""
    phases: Annotated[str | None, _as("N,M")] = None
    """In continuous time, the phases of a stay in each state, as in 2,1. With several, its hazard
    changes as it lasts."""
    dwell: Annotated[str | None, _as("FAMILY")] = None
    """In steps, the distribution of a stay's further rows: negative-binomial or poisson, or a
    rounded gamma, weibull or lognormal."""
    clock: Columns = ()
    """For forecasts by time, the measured columns that add up to the time between rows."""


@Parameter(name="*", group=COVARIATES)
@dataclass(frozen=True, kw_only=True)
class Covariates:
    transition_covariates: Annotated[tuple[str, ...], _as("[MOVE=]FORMULA")] = ()
    """On the moves, such as 'age + sex' or 'bs(age, df=4)'. A move reads the row that it leaves.
    Repeat it for moves with formulas of their own: '0->1=age', '*->died=age + sex'."""
    initial_covariates: Formula = None
    """On each subject's first state."""
    margin_covariates: Annotated[tuple[str, ...], _as("COLUMN=FORMULA")] = ()
    """On a margin's location or rate: stay=age. Name another parameter as in bmi.scale=sex. Any
    formula may hold a lag, as in 'stay=lag(stay)'."""
    shared_effects: bool = False
    """Give the margins' covariates the same coefficients in all states."""


@Parameter(name="*", group=SUBJECTS)
@dataclass(frozen=True, kw_only=True)
class Subjects:
    classes: Annotated[str, _as("N[:M]")] = "1"
    """The number of latent classes, or a range to choose from. A subject stays in one class."""
    varying: Annotated[tuple[str, ...], _as("PARTS")] = ()
    """What differs by class, among initial, transitions and emission. By default the first two."""
    class_covariates: Formula = None
    """On the odds of each class, read from the subject's first row."""
    random_by_state: bool = False
    """Give each state or move a random effect of its own. By default (1 | id) in a formula, as in
    'stay=(1 | id)', is one effect for them all. A subject may have at most three."""


# That of `Fit.parameters`, whose module would import JAX.
Method = Literal["auto", "delta", "robust", "profile", "bootstrap"]


@Parameter(name="*", group=SEARCH)
@dataclass(frozen=True, kw_only=True)
class Search:
    criterion: Literal["bic", "aic", "icl", "cv"] = "bic"
    """What chooses among the models: by default bic. cv scores subjects held out of the fit."""
    folds: Annotated[int, Parameter(validator=validators.Number(gte=2))] = 5
    """Under cv, the number of groups of subjects. By default 5."""
    count: Literal["visits", "subjects"] = "visits"
    """The sample size in BIC and ICL."""
    seed: Seed = 0
    """The same seed gives the same fit."""
    restarts: Annotated[int | None, _POSITIVE] = None
    """Starting points for each model. By default 8, and up to 64 until enough agree."""
    max_iter: Annotated[int | None, _POSITIVE] = None
    """The most steps from one start. By default 5000."""
    tol: Annotated[float | None, _POSITIVE] = None
    """Stop when less than this much log-likelihood remains to be gained. By default 1e-6."""
    penalty: Annotated[float | None, _NOT_NEGATIVE] = None
    """Pseudo-rows in every state. By default one, and only in a state that would collapse."""


@Parameter(name="*", group=FORECASTS)
@dataclass(frozen=True, kw_only=True)
class Forecasts:
    as_of: Annotated[str | None, _as("DATE")] = None
    """Use only the rows until this date or time. In continuous time, forecasts count from it."""
    forecast_steps: Annotated[str | None, _as("N,M")] = None
    """Forecast these numbers of visits past each subject's last: 1,2,5 or 1:5."""
    forecast_times: Annotated[str | None, _as("T,U")] = None
    """Or these lengths of time, such as 30,365. The model needs continuous time or a clock."""
    at: Annotated[tuple[str, ...], _as("COLUMN=VALUE")] = ()
    """A covariate's value in the future. By default it stays as on the subject's last row."""
    fitted_to: Annotated[Path | None, _as("FILE")] = None
    """The table that the model was fitted to. With it, each risk gets a 95% interval."""
    intervals: Method | None = None
    """How those intervals are found. By default auto, as in fit."""


@Parameter(name="*", group=SCORING)
@dataclass(frozen=True, kw_only=True)
class Landmarks:
    landmarks: Annotated[str, _as("T,U")]
    """The times or dates from which risks are forecast, each from the rows until then."""
    horizons: Annotated[str, _as("T,U")]
    """Lengths of time from each landmark, such as 30,365."""
    from_first_row: bool = False
    """Landmarks count from each subject's first row. Use it where times are dates or ages."""
    folds: Annotated[int | None, Parameter(validator=validators.Number(gte=2))] = None
    """Cross-validate: forecast each of so many groups of subjects by a refit to the others."""
    seed: Seed = 0
    """Fixes the folds, and the draws behind a clock."""


@Parameter(name="*", group=ROLES)
@dataclass(frozen=True, kw_only=True)
class Admissions:
    id: Annotated[str, _as("COLUMN")]
    """The subjects."""
    start: Annotated[str, _as("COLUMN")]
    """The times of admission: dates, or numbers of days."""
    stop: Annotated[str, _as("COLUMN")]
    """The times of discharge."""
    death: Column = None
    """Times of death, which need --end, or yes where a stay ended in death. A death adds a row."""
    end: Annotated[str | None, _as("DATE|COLUMN")] = None
    """The time until which admissions and deaths were recorded, such as 2021-12-31. Each survivor
    gets a closing row with the open gap."""
    tolerance: Annotated[float, _NOT_NEGATIVE, _as("DAYS")] = 0
    """An admission up to so long after a discharge is a transfer. By default 0."""


@Parameter(name="*", group=READING)
@dataclass(frozen=True, kw_only=True)
class Reading:
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where the file's numbers do not settle it."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    """The order of day, month and year, where the file's dates do not settle it."""
    missing: Annotated[tuple[str, ...], Parameter(metavar="WORD", allow_leading_hyphen=True)] = ()
    """What stands for a blank, such as -999; repeat it for each. It replaces the default: NA, N/A,
    #N/A, NaN and NULL."""
    text: Columns = ()
    """Keep this column as written: 250.10 is not 250.1, and NA is no blank. For the id column,
    every spelling is then a subject."""
    value_labels: Annotated[bool | None, Parameter(negative="--no-value-labels")] = None
    """Whether a labelled Stata or SPSS column gives its labels (the default) or its numbers."""
    sheet: Annotated[str | None, _as("NAME")] = None
    """The workbook's sheet, where several hold the columns."""
    encoding: Annotated[str | None, _as("NAME")] = None
    """The text's encoding, if it is not UTF-8, UTF-16 or Windows-1252."""

    @property
    def keywords(self) -> dict[str, Any]:
        """The given options as keywords of `read_table`."""
        given = {name: value for name, value in vars(self).items() if value not in (None, (), "")}
        return given | {"text": [*filter(None, self.text)]} if self.text else given
