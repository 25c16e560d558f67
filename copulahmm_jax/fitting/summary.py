"""A fit as text."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.regression import at_baseline
from copulahmm_jax.parameters.reporting import reported

Row = tuple[str, Any]
# A probability that has run to its boundary prints as 0.
_NEGLIGIBLE = 5e-7


def summarise(fit: Any) -> str:
    model: HMM = fit.model
    plain = at_baseline(model)
    names, hidden = model.state_names, model.n_states
    ends = "".join(f" and {name!r}" for name in names[hidden:])
    ending = "converged" if fit.converged else "NOT CONVERGED"
    lines = [
        f"HMM with {hidden} hidden state{'s' * (hidden > 1)}{ends}: "
        f"{fit.n_subjects:,.10g} subjects, {fit.n:,.10g} visits",
        f"Log-likelihood {fit.log_likelihood:,.3f} with {fit.n_parameters} parameters; "
        f"AIC {fit.aic:,.1f}, BIC {fit.bic:,.1f}",
        f"{fit.solver} {ending}; best of {len(fit.restart_columns['status'])} starts, "
        f"{fit.passes:,} passes over the data",
    ]
    chain = [
        ("expected visits", [f"{v:,.1f}" for v in fit.visits]),
        ("initial", np.exp(plain.initial.log_initial())),
    ]
    chain = [(label, _without_noise(row)) for label, row in chain]
    moves, is_timed = np.exp(plain.transitions.log_matrix())[:hidden], model.transitions.is_timed
    moves = moves if is_timed else _without_noise(moves)
    chain += [(f"{'rate ' * is_timed}from {n} to", r) for n, r in zip(names, moves, strict=False)]
    sections = [("state", names, chain), ("state", names[:hidden], [*_estimates(plain.emission)])]
    for endpoint in plain.endpoints:
        if endpoint.emission is not None:
            sections.append(("endpoint", [endpoint.column], [*_estimates(endpoint.emission)]))
    if coefficients := [*_coefficients(model)]:
        lines.append(
            "Estimates are at covariates of 0; coefficients are on the unconstrained scale"
        )
        sections.append(("coefficient", names, coefficients))
    width = max(len(label) for _, _, rows in sections for label, _ in [("endpoint", 0), *rows])
    for corner, header, rows in sections:
        lines.append("")
        for label, row in [(corner, header), *rows]:
            lines.append(label.ljust(width) + "".join(f" {_cell(value):>10}" for value in row))
    notes = (f"Warning: {note}" for note in fit.warnings)
    return "\n".join(itertools.chain(lines, [""] * bool(fit.warnings), notes))


def _coefficients(model: HMM) -> Iterator[Row]:
    for path, (value, layout) in reported(model).items():
        name, _, term = path.partition(".coefficients")
        if not term:
            continue
        value = np.asarray(value)
        if name.startswith("transitions"):
            for state, row in zip(model.state_names[: model.n_states], value, strict=False):
                yield f"{term[2:-2]} on moves from {state} to", row
        else:
            for place in np.argwhere(layout.live.any(0)):
                where = f"{name.removeprefix('emission.')}{place.tolist() or ''}"
                yield f"{term[2:-2]} on {where}", value[:, *place]


def _without_noise(row: Any) -> Any:
    return row if isinstance(row, list) else np.where(np.asarray(row) < _NEGLIGIBLE, 0, row)


def _cell(value: Any) -> str:
    return value if isinstance(value, str) else f"{float(value):.4g}"


def _estimates(emission: AbstractEmission) -> Iterator[Row]:
    for factor, context in zip(emission.factors(), emission.contexts(), strict=True):
        for label, row in factor.estimates():
            yield f"{context}: {label}" if context else label, np.asarray(row)
