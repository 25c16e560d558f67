"""A fit as text."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.model.hmm import HMM

Row = tuple[str, Any]
# A probability that has run to its boundary prints as 0.
_NEGLIGIBLE = 5e-7


def summarise(fit: Any) -> str:
    model: HMM = fit.model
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
        ("initial", model.initial.probs),
    ]
    moves = np.asarray(model.transitions.matrix)[:hidden]
    chain += [(f"from {name} to", row) for name, row in zip(names, moves, strict=False)]
    chain = [(label, _without_noise(row)) for label, row in chain]
    sections = [("state", names, chain), ("state", names[:hidden], [*_estimates(model.emission)])]
    for endpoint in model.endpoints:
        if endpoint.emission is not None:
            sections.append(("endpoint", [endpoint.column], [*_estimates(endpoint.emission)]))
    width = max(len(label) for _, _, rows in sections for label, _ in [("endpoint", 0), *rows])
    for corner, header, rows in sections:
        lines.append("")
        for label, row in [(corner, header), *rows]:
            lines.append(label.ljust(width) + "".join(f" {_cell(value):>10}" for value in row))
    notes = (f"Warning: {note}" for note in fit.warnings)
    return "\n".join(itertools.chain(lines, [""] * bool(fit.warnings), notes))


def _without_noise(row: Any) -> Any:
    return row if isinstance(row, list) else np.where(np.asarray(row) < _NEGLIGIBLE, 0, row)


def _cell(value: Any) -> str:
    return value if isinstance(value, str) else f"{float(value):.4g}"


def _estimates(emission: AbstractEmission) -> Iterator[Row]:
    for factor, context in zip(emission.factors(), emission.contexts(), strict=True):
        for label, row in factor.estimates():
            yield f"{context}: {label}" if context else label, np.asarray(row)
