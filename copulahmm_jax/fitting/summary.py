"""A fit as text, and as tables for a notebook."""

import html
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from copulahmm_jax.data.places import counted
from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.regression import at_baseline
from copulahmm_jax.parameters.reporting import reported

Row = tuple[str, Any]
# Rows of cells, the first of which is the header. Each row begins with its label.
Table = list[list[str]]
# A probability that has run to its boundary prints as 0.
_NEGLIGIBLE = 5e-7
_LEAST_WIDTH = 10


class Summary(NamedTuple):
    heading: list[str]
    tables: list[Table]
    warnings: list[str]

    @classmethod
    def of(cls, fit: Any) -> Self:
        tables = [
            [[_printable(label), *map(_cell, row)] for label, row in rows]
            for rows in _sections(fit)
        ]
        warnings = [_printable(f"Warning: {note}") for note in fit.warnings]
        return cls([*_heading(fit)], tables, warnings)

    def text(self) -> str:
        rows = [row for table in self.tables for row in table]
        first, *widths = (
            max(_LEAST_WIDTH, *(_width(row[i]) for row in rows if i < len(row)))
            for i in range(max(map(len, rows)))
        )

        def line(label: str, *cells: str) -> str:
            each = zip(cells, widths, strict=False)
            padded = "".join(" " * (1 + width - _width(cell)) + cell for cell, width in each)
            return label + " " * (first - _width(label)) + padded

        blocks = [self.heading, *([line(*row) for row in t] for t in self.tables), self.warnings]
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def html(self) -> str:
        def paragraph(lines: list[str]) -> str:
            return f"<p>{'<br>'.join(map(html.escape, lines))}</p>" * bool(lines)

        def line(tag: str, label: str, *cells: str) -> str:
            rest = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)
            return f'<tr><th style="text-align: left">{html.escape(label)}</th>{rest}</tr>'

        tables = "".join(
            f"<table><thead>{line('th', *header)}</thead>"
            f"<tbody>{''.join(line('td', *row) for row in rows)}</tbody></table>"
            for header, *rows in self.tables
        )
        # Without these classes a notebook would typeset a name such as $x$.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"{paragraph(self.heading)}{tables}{paragraph(self.warnings)}</div>"
        )


def _heading(fit: Any) -> Iterator[str]:
    model: HMM = fit.model
    ends = "".join(f" and {endpoint.column!r}" for endpoint in model.endpoints)
    yield (
        f"HMM with {counted(model.n_states, 'hidden state')}{ends}: "
        f"{counted(fit.n_subjects, 'subject')}, {counted(fit.n, 'visit')}"
    )
    yield (
        f"Log-likelihood {fit.log_likelihood:,.3f} with {counted(fit.n_parameters, 'parameter')}; "
        f"AIC {fit.aic:,.1f}, BIC {fit.bic:,.1f}"
    )
    starts = len(fit.restart_columns["status"])
    yield (
        f"{_printable(fit.solver)} {'converged' if fit.converged else 'NOT CONVERGED'}; "
        f"{'best of ' * (starts > 1)}{counted(starts, 'start')}, "
        f"{fit.passes:,} passes over the data"
    )
    if model.covariates:
        yield "Estimates are at covariates of 0; coefficients are on the unconstrained scale"


def _sections(fit: Any) -> Iterator[list[Row]]:
    model: HMM = fit.model
    plain, names, hidden = at_baseline(model), model.state_names, model.n_states
    moves, is_timed = np.exp(plain.transitions.log_matrix())[:hidden], model.transitions.is_timed
    moves = moves if is_timed else _without_noise(moves)
    yield [
        ("state", names),
        ("expected visits", [f"{visits:,.1f}" for visits in fit.visits]),
        ("initial", _without_noise(np.exp(plain.initial.log_initial()))),
        *((f"{'rate ' * is_timed}from {n} to", r) for n, r in zip(names, moves, strict=False)),
    ]
    if estimates := [*_estimates(plain.emission)]:
        yield [("state", names[:hidden]), *estimates]
    for endpoint in plain.endpoints:
        if endpoint.emission is not None:
            yield [("endpoint", [endpoint.column]), *_estimates(endpoint.emission)]
    if coefficients := [*_coefficients(model)]:
        yield [("coefficient", names[: max(len(row) for _, row in coefficients)]), *coefficients]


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


def _estimates(emission: AbstractEmission) -> Iterator[Row]:
    for factor, context in zip(emission.factors(), emission.contexts(), strict=True):
        for label, row in factor.estimates():
            values = _without_noise(row) if label.startswith("P(") else np.asarray(row)
            yield f"{context}: {label}" if context else label, values


def _without_noise(row: Any) -> np.ndarray:
    return np.where(np.asarray(row) < _NEGLIGIBLE, 0, row)


def _cell(value: Any) -> str:
    return _printable(value) if isinstance(value, str) else f"{float(value):.4g}"


def _printable(text: str) -> str:
    """A line break or a terminal's control code in a name is spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _width(text: str) -> int:
    """In a terminal's cells."""
    return sum(
        2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text
    )
