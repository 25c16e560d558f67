"""The models that the options describe, checked as far as they can be without the file."""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypedDict

from copulahmm_jax.cli.options import Chain, Covariates, Forecasts, Measures, Roles, Subjects
from copulahmm_jax.cli.terminal import Misuse

# Each name's class in copulahmm_jax.
FAMILIES = {
    "normal": "Normal",
    "lognormal": "LogNormal",
    "exponential": "Exponential",
    "gamma": "Gamma",
    "weibull": "Weibull",
    "student-t": "StudentT",
    "beta": "Beta",
    "bernoulli": "Bernoulli",
    "categorical": "Categorical",
    "ordinal": "Ordinal",
    "poisson": "Poisson",
    "negative-binomial": "NegativeBinomial",
}
COPULAS = {
    "none": None,
    "gaussian": "GaussianCopula",
    "student-t": "StudentTCopula",
    "clayton": "ClaytonCopula",
    "gumbel": "GumbelCopula",
    "frank": "FrankCopula",
    "joe": "JoeCopula",
}
STRUCTURES = ("EEA", "VVA", "VEA", "EVA", "VVI", "VEI", "EVI", "EEI")
DISCRETE = ("bernoulli", "categorical", "ordinal", "poisson", "negative-binomial")
_OVER_LEVELS = ("categorical", "ordinal")
_PARTS = ("initial", "transitions", "emission")
DWELLS = ("negative-binomial", "poisson", "gamma", "weibull", "lognormal")
# The least and the most by which a move may raise the hidden state's number.
REACH = {"forward": (0, math.inf), "adjacent": (-1, 1), "next": (0, 1)}
_MOVE = r"\s*(?:[0-9]+|\*)\s*->[^=]+"
MAX_STATES, MAX_CANDIDATES, MAX_HORIZONS = 100, 500, 1000


class Horizons(TypedDict, total=False):
    steps: list[int]
    times: list[float]


@dataclass
class Margin:
    """What the options say of one measured column."""

    family: str
    rounding: tuple[float, str] | None = None
    is_inflated: bool = False
    flags: dict[str, str] = field(default_factory=dict)
    """The arguments of `Censored`."""
    formulas: dict[str, str] = field(default_factory=dict)
    """The formula of each parameter, with "" for the family's location."""

    @property
    def is_plain_normal(self) -> bool:
        return self.family == "normal" and not (self.rounding or self.is_inflated or self.flags)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The options of `fit` that describe the models, parsed and checked."""

    roles: Roles
    measures: Measures
    chain: Chain
    covariates: Covariates
    subjects: Subjects
    margins: dict[str, Margin]
    levels: dict[str, list[str]]
    gaussian: list[str]
    """The columns under the structure."""
    joined: list[str]
    """The columns under the copula."""
    structures: list[str]
    copulas: list[str]
    state_counts: list[int]
    class_counts: list[int]
    varying: list[str]
    missingness: list[str] | None
    moves: str | list[str]
    """The word any, a key of `REACH`, or each move by name."""
    move_formulas: str | dict[str, str] | None
    cuts: list[str] | None
    phases: list[int] | None
    dwell: str | None


def make_plan(
    roles: Roles, measures: Measures, chain: Chain, covariates: Covariates, subjects: Subjects
) -> Plan:
    """Return the plan of these options. Raise `Misuse` if they contradict one another."""
    margins = _margins(measures, covariates)
    structures = _choices("--structure", measures.structure, STRUCTURES)
    copulas = _choices("--copula", measures.copula, COPULAS) or ["none"]
    independent = _among("--independent", measures.independent, margins)
    dependent = [column for column in margins if column not in independent]
    gaussian = [column for column in dependent if structures and margins[column].is_plain_normal]
    joined = [column for column in dependent if column not in gaussian and copulas != ["none"]]
    phases = None if chain.phases is None else _phases(chain.phases)
    usual = str(len(phases)) if phases else "2:4" if chain.dwell else "1:4"
    counts = _whole_numbers("--states", usual if chain.states is None else chain.states, MAX_STATES)
    moves, formulas = _moves(chain.moves), _move_formulas(covariates.transition_covariates)
    ends = "->".join(formulas if isinstance(formulas, dict) else ()).split("->")
    needed = 1 + max((int(end) for end in ends if re.fullmatch("[0-9]{1,9}", end)), default=0)
    has_outcome = roles.known_state or roles.death or chain.endpoint or chain.after_visit
    in_time = {"--exact": roles.exact, "--cuts": chain.cuts, "--phases": chain.phases}
    timed = next((option for option, value in in_time.items() if value), None)
    classes = _whole_numbers("--classes", subjects.classes, MAX_STATES)
    n_candidates = len(counts) * len(classes) * len(copulas) * max(len(structures), 1)
    _among("--clock", chain.clock, margins)
    _among("--at-entry", chain.at_entry, margins)
    named = [*margins, *filter(None, [measures.gate]), *{*chain.endpoint, *chain.after_visit}]
    twice = next((column for column in named if named.count(column) > 1), None)
    faults = {
        "Say which columns to model, as in --margin stay=gamma, or give --known-state.": (
            not margins and not has_outcome
        ),
        "Without a --margin, states cannot be chosen. Give their number, as in --states 3.": (
            not margins and len(counts) > 1
        ),
        "Without a --margin or --known-state, nothing tells states apart. Give --states 1.": (
            not (margins or roles.known_state) and counts != [1]
        ),
        "--gate and --missingness need a --margin.": (
            not margins and (measures.gate or measures.missingness)
        ),
        f"Column {twice!r} can be only one of --margin, --gate and an endpoint.": twice,
        "--structure needs columns with --margin COLUMN=normal that are not rounded, censored or "
        "zero-inflated.": structures and not gaussian,
        "--bands needs --structure.": measures.bands is not None and not structures,
        "The columns under --structure share one mean formula. Give each the same "
        "--margin-covariates, or take one out with --independent.": any(
            margins[column].formulas != margins[gaussian[0]].formulas for column in gaussian
        ),
        "--copula needs two or more --margin columns, outside --structure and --independent.": (
            copulas != ["none"] and len(joined) < 2
        ),
        "--flip takes a column that a --copula joins.": not {*measures.flip} <= {*joined},
        "--at-entry needs an --endpoint.": (
            chain.at_entry and not {*chain.endpoint} - {*chain.after_visit}
        ),
        "--death and --end need --id and --time.": (
            (roles.death or roles.end) and not (roles.id and roles.time)
        ),
        "--continuous-time needs --time.": chain.continuous_time and roles.time is None,
        "--continuous-time reads the rows' times, and takes no --clock.": (
            chain.continuous_time and chain.clock
        ),
        f"{timed} needs --continuous-time.": timed and not chain.continuous_time,
        "--phases takes a number for each hidden state, which --states contradicts.": (
            phases and counts != [len(phases)]
        ),
        "--dwell counts steps. In continuous time, use --phases.": (
            chain.dwell and chain.continuous_time
        ),
        "--dwell takes no --transition-covariates.": chain.dwell and formulas,
        f"--transition-covariates names state {needed - 1}, so give --states from {needed}.": (
            counts[0] < needed
        ),
        "--moves by name needs one number of --states.": (
            isinstance(moves, list) and len(counts) > 1
        ),
        "--varying and --class-covariates need --classes, with 2 or more.": (
            (subjects.varying or subjects.class_covariates) and classes == [1]
        ),
        "--classes are of subjects, and need --id.": classes != [1] and not roles.id,
        "--shared-effects needs --margin-covariates.": (
            covariates.shared_effects and not covariates.margin_covariates
        ),
        f"These options make {n_candidates:,} models, and the limit is {MAX_CANDIDATES}. Narrow "
        "--states, --classes, --copula or --structure.": n_candidates > MAX_CANDIDATES,
    }
    if fault := next((message for message, holds in faults.items() if holds), None):
        raise Misuse(fault)
    return Plan(
        roles=roles,
        measures=measures,
        chain=chain,
        covariates=covariates,
        subjects=subjects,
        margins=margins,
        levels=_levels(measures, margins),
        gaussian=gaussian,
        joined=joined,
        structures=structures,
        copulas=copulas,
        state_counts=counts,
        class_counts=classes,
        varying=_choices("--varying", subjects.varying, _PARTS) or [*_PARTS[:2]],
        missingness=_missingness(measures.missingness),
        moves=moves,
        move_formulas=formulas,
        cuts=None if chain.cuts is None else listed("--cuts", chain.cuts),
        phases=phases,
        dwell=None if chain.dwell is None else _choice("--dwell", chain.dwell, DWELLS),
    )


def horizons(forecasts: Forecasts) -> Horizons:
    """Return the `steps` or `times` argument of `forecast`, or {} if no forecast is wanted."""
    steps, times = forecasts.forecast_steps, forecasts.forecast_times
    if steps is not None and times is not None:
        raise Misuse("Give --forecast-steps or --forecast-times, not both.")
    if forecasts.intervals and forecasts.fitted_to is None:
        raise Misuse(
            "Intervals need the data of the fit, and a model file holds no patient data. Add "
            "--fitted-to FILE, with the table that fit read."
        )
    if steps is not None:
        return {"steps": _whole_numbers("--forecast-steps", steps, MAX_HORIZONS)}
    if times is not None:
        return {"times": lengths_of_time("--forecast-times", times)}
    if forecasts.at or forecasts.fitted_to:
        option = "--at" if forecasts.at else "--fitted-to"
        raise Misuse(f"{option} needs --forecast-steps or --forecast-times.")
    return {}


def listed(option: str, text: str) -> list[str]:
    """Return the entries of a list with commas between."""
    entries = [entry.strip() for entry in text.split(",")]
    if not all(entries):
        raise Misuse(f"{option} takes values with commas between, not {text!r}.")
    return entries


def lengths_of_time(option: str, text: str) -> list[float]:
    """Return the distinct positive numbers of a list, in order."""
    return sorted({_positive(option, entry) for entry in text.split(",")})


def assigned(option: str, texts: Iterable[str], names: Collection[str]) -> dict[str, str]:
    """Return the text after each "NAME=". As a name may hold "=", the longest match is taken."""
    values = {}
    for text in texts:
        fitting = [name for name in names if text == name or text.startswith(f"{name}=")]
        if not fitting:
            known = ", ".join(map(repr, names)) or "none"
            raise Misuse(f"{option} {text!r} names none of the columns that it can: {known}.")
        if (name := max(fitting, key=len)) in values:
            raise Misuse(f"{option} is given twice for {name!r}.")
        values[name] = text[len(name) + 1 :]
    return values


def _margins(measures: Measures, covariates: Covariates) -> dict[str, Margin]:
    margins: dict[str, Margin] = {}
    for text in measures.margin:
        column, _, family = text.rpartition("=")
        if not column:
            raise Misuse(f"--margin takes COLUMN=FAMILY, as in stay=gamma, not {text!r}.")
        if column in margins:
            raise Misuse(f"--margin is given twice for {column!r}.")
        margins[column] = Margin(_choice("--margin", family, FAMILIES))
    for column, text in assigned("--rounded", measures.rounded, margins).items():
        if margins[column].family in DISCRETE:
            raise Misuse(f"--rounded is for continuous margins, and {column!r} is discrete.")
        margins[column].rounding = _rounding(text)
    for column in _among("--zero-inflated", measures.zero_inflated, margins):
        margins[column].is_inflated = True
    for side, texts in (("right", measures.right_censored), ("left", measures.left_censored)):
        for column, flag in assigned(f"--{side}-censored", texts, margins).items():
            if not flag:
                raise Misuse(f"--{side}-censored takes COLUMN=FLAG, with a yes/no column as FLAG.")
            margins[column].flags[f"{side}_flag"] = flag
    for column, name, formula in _formulas(covariates.margin_covariates, margins):
        if name in margins[column].formulas:
            raise Misuse(f"--margin-covariates is given twice for {column!r}. Join them with +.")
        margins[column].formulas[name] = formula
    return margins


def _formulas(texts: Iterable[str], columns: Collection[str]) -> Iterator[tuple[str, str, str]]:
    """Yield the column, the parameter and the formula of each --margin-covariates."""
    any_column = "|".join(map(re.escape, sorted(columns, key=len, reverse=True)))
    for text in texts:
        if not (match := re.fullmatch(rf"({any_column})(?:\.(\w+))?=(.+)", text)):
            raise Misuse(
                f"--margin-covariates takes COLUMN=FORMULA for a --margin column, not {text!r}."
            )
        yield match[1], match[2] or "", match[3]


def _moves(text: str) -> str | list[str]:
    if "->" not in text:
        return _choice("--moves", text, ["any", *REACH])
    moves = listed("--moves", text)
    if stray := [move for move in moves if not re.fullmatch(_MOVE, move)]:
        raise Misuse(f"--moves takes moves such as 0->1 or *->died, not {stray[0]!r}.")
    return moves


def _move_formulas(texts: Collection[str]) -> str | dict[str, str] | None:
    """Return the `formula` of a chain. One without a move is for the moves that have no other."""
    formulas = {}
    for text in texts:
        match = re.fullmatch(rf"({_MOVE})=(.+)", text, re.DOTALL)
        if not match and re.match(_MOVE, text):
            raise Misuse(
                f"--transition-covariates takes MOVE=FORMULA, as in '0->1=age', not {text!r}."
            )
        move = re.sub(r"\s*->\s*", "->", match[1].strip()) if match else "*->*"
        if move in formulas:
            raise Misuse(f"--transition-covariates is given twice for {move}. Join them with +.")
        formulas[move] = match[2] if match else text
    return formulas.get("*->*") if formulas.keys() <= {"*->*"} else formulas


def _phases(text: str) -> list[int]:
    if not re.fullmatch(r" *[1-9][0-9]? *(, *[1-9][0-9]? *)*", text):
        raise Misuse(f"--phases takes a number from 1 for each state, as in 2,1, not {text!r}.")
    return [*map(int, text.split(","))]


def _rounding(text: str) -> tuple[float, str]:
    step, _, how = text.partition(":")
    if step.isalpha() and not how:
        step, how = "", step
    ways = ("nearest", "up", "down")
    return _positive("--rounded", step or "1"), _choice("--rounded", how or "nearest", ways)


def _levels(measures: Measures, margins: dict[str, Margin]) -> dict[str, list[str]]:
    columns = [column for column, margin in margins.items() if margin.family in _OVER_LEVELS]
    written = assigned("--levels", measures.levels, [*columns, *filter(None, [measures.gate])])
    levels = {column: [*map(str.strip, text.split(","))] for column, text in written.items()}
    for column, names in levels.items():
        if not all(names) or len(set(names)) < len(names):
            raise Misuse(f"--levels takes different levels with commas between: {column}=a,b,c.")
    return levels


def _missingness(text: str | None) -> list[str] | None:
    if text is None:
        return None
    by, _, time = text.partition(":")
    return [
        _choice("--missingness", by, ("state", "column")),
        _choice("--missingness", time or "constant", ("constant", "visit", "linear")),
    ]


def _among(option: str, columns: Collection[str], margins: Collection[str]) -> Collection[str]:
    if stray := [column for column in columns if column not in margins]:
        raise Misuse(f"{option} takes a column that has a --margin, and {stray[0]!r} has none.")
    return columns


def _choices(option: str, texts: Iterable[str], names: Collection[str]) -> list[str]:
    words = [word for text in texts for word in text.split(",")]
    chosen = [_choice(option, word, [*names, "all"]) for word in words]
    return list(names) if "all" in chosen else list(dict.fromkeys(chosen))


def _choice(option: str, word: str, names: Collection[str]) -> str:
    """Return the name that `word` spells, in any letter case and with or without hyphens."""
    spellings = {re.sub("[-_ ]", "", name).lower(): name for name in names}
    spelled = re.sub("[-_ ]", "", word).lower()
    if name := spellings.get("studentt" if spelled == "t" else spelled):
        return name
    near = difflib.get_close_matches(spelled, spellings, n=1)
    hint = f" Did you mean {spellings[near[0]]}?" if near else ""
    raise Misuse(f"{option} does not know {word!r}.{hint} The choices are {', '.join(names)}.")


def _whole_numbers(option: str, text: str, limit: int) -> list[int]:
    """Return the sorted numbers of a list of numbers and inclusive ranges, such as "2,4:5"."""
    numbers: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r" *([0-9]{1,9})(?::([0-9]{1,9}))? *", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= first <= last <= limit:
            raise Misuse(
                f"{option} takes a number from 1 to {limit} or a rising range such as 2:6, not "
                f"{text!r}."
            )
        numbers.update(range(first, last + 1))
    return sorted(numbers)


def _positive(option: str, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise Misuse(f"{option} takes positive numbers such as 0.5, not {text!r}.")
    return number
