"""The names that model files give to the package's parts, their fields and a fit's record.

A name in a file never changes. After renaming a class or an attribute, change only the Python
side of its entry. A new part or field gets an entry, and a new field is also declared with
`metadata={"optional": True}` and the default that older files imply.
"""

import dataclasses
from typing import NamedTuple

from copulahmm_jax import chains, copulas, emissions, margins
from copulahmm_jax.margins.from_tfp import AbstractFromTFP
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM, Endpoint
from copulahmm_jax.parameters.part import Part

# It marks a user's class, which then never passes for one of the package's, now or later.
USER = "user:"


class Entry(NamedTuple):
    kind: type[Part]
    attributes: dict[str, str]
    """The attribute behind each field of the file, in the file's order."""


def _entry(kind: type[Part], **attributes: str) -> Entry:
    return Entry(kind, attributes)


# "Name in the file": _entry(class, field_in_the_file="attribute", ...)
_HMM = _entry(
    HMM,
    initial="initial",
    transitions="transitions",
    emission="emission",
    endpoints="endpoints",
    n_states="n_states",
    clock="clock",
    time_unit="time_unit",
)
PARTS = {
    "HMM": _HMM,
    "LatentClasses": _entry(
        LatentClasses,
        membership="membership",
        **_HMM.attributes,
        n_classes="n_classes",
        varying="varying",
    ),
    "Endpoint": _entry(Endpoint, column="column", after_visit="after_visit", emission="emission"),
    # Chains
    "ContinuousTime": _entry(
        chains.ContinuousTime, rates="rates", advancing="paces", phases="phases"
    ),
    "Initial": _entry(chains.Initial, probs="probs"),
    "SemiMarkov": _entry(chains.SemiMarkov, matrix="matrix", dwell="dwell"),
    "Stationary": _entry(chains.Stationary, probs="probs"),
    "Transitions": _entry(chains.Transitions, matrix="matrix", advancing="paces"),
    # Emissions
    "EmissionMixture": _entry(
        emissions.EmissionMixture,
        probs="probs",
        component="components",
        n_components="n_components",
    ),
    "Gated": _entry(emissions.Gated, column="column", probs="probs", branches="branches"),
    "Joint": _entry(emissions.Joint, margins="margins", copula="copula"),
    "Missingness": _entry(
        emissions.Missingness,
        columns="columns",
        by="by",
        time="time",
        chances="chances",
        slopes="slopes",
    ),
    "MultivariateNormal": _entry(
        emissions.MultivariateNormal,
        columns="columns",
        structure="structure",
        bands="bands",
        loc="loc",
        t_factor="t_factor",
        d_factor="d_factor",
    ),
    "Product": _entry(emissions.Product, emissions="emissions"),
    "Unmeasured": _entry(emissions.Unmeasured),
    # Margins
    "Bernoulli": _entry(margins.Bernoulli, probs="probs"),
    "Beta": _entry(margins.Beta, concentration1="concentration1", concentration0="concentration0"),
    "Categorical": _entry(margins.Categorical, probs="probs", levels="levels"),
    "Censored": _entry(
        margins.Censored, margin="margin", right_flag="right_flag", left_flag="left_flag"
    ),
    "Exponential": _entry(margins.Exponential, rate="rate"),
    "Gamma": _entry(margins.Gamma, concentration="concentration", rate="rate"),
    "LogNormal": _entry(margins.LogNormal, loc="loc", scale="scale"),
    "MarginMixture": _entry(
        margins.MarginMixture, probs="probs", component="components", n_components="n_components"
    ),
    "NegativeBinomial": _entry(
        margins.NegativeBinomial, mean="mean", concentration="concentration"
    ),
    "Normal": _entry(margins.Normal, loc="loc", scale="scale"),
    "Ordinal": _entry(margins.Ordinal, loc="loc", cutpoints="cutpoints", levels="levels"),
    "Poisson": _entry(margins.Poisson, rate="rate"),
    "Rounded": _entry(margins.Rounded, margin="margin", step="step", how="how"),
    "StudentT": _entry(margins.StudentT, df="df", loc="loc", scale="scale"),
    "VonMises": _entry(margins.VonMises, loc="loc", concentration="concentration"),
    "Weibull": _entry(margins.Weibull, concentration="concentration", scale="scale"),
    "ZeroInflated": _entry(margins.ZeroInflated, margin="margin", probs="probs"),
    # Copulas
    "ClaytonCopula": _entry(copulas.ClaytonCopula, theta="theta"),
    "FrankCopula": _entry(copulas.FrankCopula, theta="theta"),
    "GaussianCopula": _entry(copulas.GaussianCopula, correlation="correlation", points="points"),
    "GumbelCopula": _entry(copulas.GumbelCopula, theta="theta"),
    "JoeCopula": _entry(copulas.JoeCopula, theta="theta"),
    "PositiveFrankCopula": _entry(copulas.PositiveFrankCopula, theta="theta"),
    "Rotated": _entry(copulas.Rotated, copula="copula", flip="flip"),
    "StudentTCopula": _entry(
        copulas.StudentTCopula, correlation="correlation", df="df", points="points"
    ),
}

# The attribute of `Design` behind each field of a stored formula.
DESIGN = {
    "formula": "formula",
    "columns": "columns",
    "names": "names",
    "centres": "centres",
    "scales": "scales",
    "levels": "levels",
    "states": "states",
    "first_values": "first_values",
}

# The fields of a regression with random effects. Only an intercept with a slope has the second.
RANDOM = ("random_scale", "random_correlation")

# The attribute of `Fit` behind each field of its record.
FIT = {
    "log_likelihood": "log_likelihood",
    "n": "n",
    "n_subjects": "n_subjects",
    "converged": "converged",
    "passes": "passes",
    "solver": "solver",
    "warnings": "warnings",
    "visits": "visits",
    "viterbi_log_joint": "viterbi_log_joint",
    "trace_columns": "trace_columns",
    "restart_columns": "restart_columns",
    "spline_columns": "spline_columns",
    "roles": "roles",
    "reading": "reading",
    "pseudo_rows": "pseudo_rows",
    "weight_scale": "weight_scale",
    "ranges": "ranges",
}

# The key of `Fit.roles` behind each field of the record's `roles`.
ROLES = {
    "id": "id",
    "time": "time",
    "state": "state",
    "weight": "weight",
    "given": "given",
    "censored": "censored",
    "exact": "exact",
}

# The key of `Fit.reading` behind each field of the record's `reading`.
READING = {
    "missing": "missing",
    "text": "text",
    "value_labels": "value_labels",
    "death": "death",
    "end": "end",
    "censored": "censored",
    "carry_forward": "carry_forward",
    "encoding": "encoding",
    "sheet": "sheet",
    "decimal": "decimal",
    "date_order": "date_order",
    "separator": "separator",
    "date_form": "date_form",
}


def part_name(kind: type[Part]) -> str:
    """Return the name under which a file holds parts of this class."""
    if issubclass(kind, AbstractFromTFP) and AbstractFromTFP in kind.__bases__:
        return f"{USER * (not kind.has_tfp_family())}FromTFP({kind.family.__name__})"
    names = (name for name, entry in PARTS.items() if entry.kind is kind)
    return next(names, f"{USER}{kind.__name__}")


def field_names(kind: type[Part]) -> dict[str, str]:
    """Return the name in a file of each attribute of `kind`, in the file's order.

    A user's class keeps the names of the fields that it inherits. Its own go by their attributes.
    """
    inherited = {
        attribute: name
        for entry in PARTS.values()
        if issubclass(kind, entry.kind)
        for name, attribute in entry.attributes.items()
    }
    return inherited | {f.name: f.name for f in dataclasses.fields(kind) if f.name not in inherited}
