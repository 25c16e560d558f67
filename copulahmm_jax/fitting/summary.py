"""A fit as text, and as tables for a notebook."""

import functools
import html
import re
import textwrap
import unicodedata
from collections.abc import Collection, Iterator
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from copulahmm_jax.chains.semi_markov import SemiMarkov
from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.margins.labels import margin_estimates
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.stays import Stays
from copulahmm_jax.model.unrolling import memoryless
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.linear import Linear
from copulahmm_jax.parameters.log_prior import has_prior
from copulahmm_jax.parameters.moves import move_name
from copulahmm_jax.parameters.part import reported, written_layouts
from copulahmm_jax.parameters.prior import Ridge
from copulahmm_jax.parameters.regression import at_baseline, is_regression
from copulahmm_jax.parameters.splines import spline_terms
from copulahmm_jax.parameters.ties import Place, tied_places

Row = tuple[str, Collection[str | float]]
# Rows of cells, the first of which is the header. Each row begins with its label.
Table = list[list[str]]
# A probability that has run to its boundary prints as 0.
_NEGLIGIBLE = 5e-7
_LEAST_WIDTH = 10
_LONGEST_TIES = 200


class Summary(NamedTuple):
    """The parts of a summary, as text that is safe to print."""

    heading: list[str]
    tables: list[Table]
    warnings: list[str]

    @classmethod
    def of(
        cls,
        heading: list[str],
        model: HMM,
        visits: list[float],
        warnings: list[str],
        splines: dict[str, list] | None,
    ) -> Self:
        """Return the summary of a model whose states have these expected `visits`."""
        tables = [
            [[_printable(label), *map(_cell, row)] for label, row in rows]
            for rows in (*_sections(model, visits), *_splines(splines))
        ]
        warnings = [_printable(f"Warning: {note}") for note in warnings]
        heading = [*heading, *tie_lines(model), *prior_lines(model)]
        return cls([*map(_printable, heading)], tables, warnings)

    def text(self) -> str:
        """Return the summary in aligned columns, for a terminal."""
        rows = [row for table in self.tables for row in table]
        first, *widths = (
            max(_LEAST_WIDTH, *(_width(row[i]) for row in rows if i < len(row)))
            for i in range(max(map(len, rows)))
        )

        def line(label: str, *cells: str) -> str:
            pairs = zip(cells, widths, strict=False)
            padded = "".join(" " * (1 + width - _width(cell)) + cell for cell, width in pairs)
            return label + " " * (first - _width(label)) + padded

        blocks = [self.heading, *([line(*row) for row in t] for t in self.tables), self.warnings]
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def html(self) -> str:
        """Return the summary as escaped HTML, for a notebook."""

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


def tie_lines(model: HMM) -> list[str]:
    """Return a line for each parameter with ties, which names the entries that are one."""
    lines, of_splines = [], tuple(f"[{term!r}]" for term in spline_terms(model))
    for name, layout in written_layouts(model).items():
        if layout.holds_weights or not layout.is_tied or not (groups := tied_places(layout)):
            continue
        is_chain = name.startswith("transitions") and ".dwell." not in name
        if is_chain and model.template.transitions.has_state_axes:
            texts = _tied_moves(model, groups, is_effect=".coefficients" in name)
        elif layout.tie_numbers is None:
            texts = [["all states"]] if 0 in layout.ties else []
        elif layout.constraint.is_whole:
            texts = [[f"[{place[0]}]" for place in g] for g in groups]
        else:
            texts = [[str(list(place)) for place in g] for g in groups]
        # A spline's columns are tied alike, and get one line.
        name = re.sub(r"\[\d+\]", "", name) if name.endswith(of_splines) else name
        if joined := "; ".join(dict.fromkeys(" = ".join(group) for group in texts)):
            lines.append(
                f"Tied in {name}: {textwrap.shorten(joined, _LONGEST_TIES, placeholder=' ...')}"
            )
    return [*dict.fromkeys(lines)]


def _tied_moves(model: HMM, groups: list[list[Place]], is_effect: bool) -> list[list[str]]:
    """Return the names of each group's moves. An effect is always one in all phases of a state."""
    states, names = model.state_map, model.state_names
    names = [names[state] for state in states.states] if is_effect else states.names(names)
    texts = ([*dict.fromkeys(move_name(place, names) for place in group)] for group in groups)
    return [moves for moves in texts if len(moves) > 1]


def prior_lines(model: HMM) -> list[str]:
    """Return a line for each parameter that has a prior."""
    if not has_prior(model):
        return []
    return [
        f"Prior on {name}: {x.prior.text(x)}"
        for name, (_, x) in reported(model).items()
        if x.prior and x.n_free and x.prior.family != Ridge()
    ]


def _splines(columns: dict[str, list] | None) -> Iterator[list[Row]]:
    """Yield the table of `Fit.splines`, which stands for coefficients that mean nothing alone."""
    if columns is not None:
        names = ("term", "parameter", "effective_parameters", "smoothing")
        rows = zip(*(columns[name] for name in names), strict=True)
        yield [
            ("spline", ["parameters", "smoothing"]),
            *((f"{term} on {name.removeprefix('emission.')}", row) for term, name, *row in rows),
        ]


def _class_sections(model: LatentClasses, visits: list[float]) -> Iterator[list[Row]]:
    """Yield the classes' probabilities, and each table of `_sections` by class or once for all."""
    (_, probs), *slopes = (
        (name, np.asarray(x)) for name, (x, _) in reported(model.membership).items()
    )
    terms = ((name.partition(".coefficients")[2][2:-2], row) for name, row in slopes)
    yield [
        ("class", [*map(str, range(model.n_classes))]),
        ("probability", _without_noise(probs)),
        *(
            (f"{term} on the log odds", row)
            for term, row in terms
            if term not in spline_terms(model)
        ),
    ]
    yield [("state", model.state_names), _visits(visits)]
    for by_class in zip(*(_sections(one, None) for one in model.classes), strict=True):
        texts = [[[*map(_cell, row)] for _, row in rows] for rows in by_class]
        if all(text == texts[0] for text in texts):
            yield by_class[0]
            continue
        for number, ((label, header), *rows) in enumerate(by_class):
            yield [(f"class {number}: {label}", header), *rows]


def _visits(visits: list[float]) -> Row:
    return "expected visits", [f"{count:,.1f}" for count in visits]


def _sections(model: HMM, visits: list[float] | None) -> Iterator[list[Row]]:
    """Yield the rows of each table: the chain, the emission, each endpoint and the coefficients."""
    if isinstance(model, LatentClasses):
        yield from _class_sections(model, visits or [])
        return
    names, hidden, is_timed = model.state_names, model.n_states, model.transitions.is_timed
    plain, (log_initial, log_matrix) = at_baseline(model), jax.device_get(_chain_logs(model))
    matrix, states = np.exp(log_matrix), model.state_map
    first = states.summed(states.entered(np.exp(log_initial)))
    if states.is_identity and not model.transitions.counts_ages:
        label, moves = "rate " * is_timed + "from {} to", matrix[:hidden]
        moves, lengths = moves if is_timed else _without_noise(moves), []
    else:
        stays = Stays.of(matrix, states)
        label, moves = "next after {}", _without_noise(stays.following)
        lengths = [("mean stay", np.asarray(stays.mean)), *_dwell(model)]
    yield [
        ("state", names),
        *([] if visits is None else [_visits(visits)]),
        ("initial", _without_noise(first)),
        *lengths,
        *((label.format(name), row) for name, row in zip(names, moves, strict=False)),
    ]
    if is_timed and model.transitions.has_state_axes and not states.is_identity:
        phases = states.names(names)
        rows = zip(phases[: states.n_hidden], matrix, strict=False)
        yield [("phase", phases), *((f"rate from {name} to", row) for name, row in rows)]
    if estimates := [*_estimates(plain.emission)]:
        yield [("state", names[:hidden]), *estimates]
    for endpoint in plain.endpoints:
        if endpoint.emission is not None:
            yield [("endpoint", [endpoint.column]), *_estimates(endpoint.emission)]
    if coefficients := [*_coefficients(model)]:
        yield [("coefficient", names[: max(len(row) for _, row in coefficients)]), *coefficients]
    if spreads := [*_random_effects(model)]:
        yield [("random effect", names[: max(len(row) for _, row in spreads)]), *spreads]


@functools.partial(compiled, is_light=True)
def _chain_logs(model: HMM) -> tuple[Float[Array, " hidden"], Float[Array, "states states"]]:
    plain = memoryless(at_baseline(model))
    return plain.initial.log_initial(), plain.transitions.log_matrix()


def _dwell(model: HMM) -> Iterator[Row]:
    """Yield the parameters of a semi-Markov chain's stays, in the states that can be left."""
    if isinstance(chain := model.transitions, SemiMarkov):
        for label, row in margin_estimates(chain.dwell, "dwell"):
            yield label, ["." if chain.is_final[state] else x for state, x in enumerate(row)]


def _coefficients(model: HMM) -> Iterator[Row]:
    of_splines = spline_terms(model)
    for path, (value, layout) in reported(model).items():
        name, _, term = path.partition(".coefficients")
        if term and term[2:-2] not in of_splines:
            yield from _by_state(
                model, term[2:-2], name, np.asarray(value), layout.is_free, layout.pattern != 0
            )


def _random_effects(model: HMM) -> Iterator[Row]:
    for path, linear in jax.tree.leaves_with_path(model, is_leaf=is_regression):
        if not isinstance(linear, Linear) or linear.random is None:
            continue
        name, has_effect = jax.tree_util.keystr(path)[1:], linear.random.places >= 0
        scales = np.reshape(linear.random_scale, has_effect.shape)
        terms = ["intercept" if i is None else [*linear.slopes][i] for i in linear.random_columns]
        rows = [(f"sd of {t}", scales[..., i], has_effect[..., i]) for i, t in enumerate(terms)]
        if (matrix := linear.random_correlation) is not None:
            rows.append(("their correlation", np.asarray(matrix)[..., 1, 0], has_effect.all(-1)))
        for label, value, exists in rows:
            yield from _by_state(model, label, name, value, exists, exists)


def _by_state(
    model: HMM, label: str, name: str, value: np.ndarray, is_shown: np.ndarray, is_move: np.ndarray
) -> Iterator[Row]:
    """Yield the rows of an array in the shape of the parameter `name`, with a column a state."""
    part = {"initial": model.stored_initial, "transitions": model.transitions}.get(
        name.split(".")[0]
    )
    if part is not None and not part.has_state_axes:
        for place in np.ndindex(value.shape):
            yield f"{label} on {name}{list(place) or ''}", value[place][None]
    elif part is model.transitions:
        is_first = model.state_map.first_of_moves(is_move)
        summed = model.state_map.summed
        value, exists = (summed(summed(a * is_first).T).T for a in (value, 1))
        for state in np.flatnonzero(exists.any(1)):
            row = [
                x if is_on else "." for x, is_on in zip(value[state], exists[state], strict=True)
            ]
            yield f"{label} on moves from {model.state_names[state]} to", row
    else:
        for place in np.argwhere(is_shown.any(0)):
            where = f"{name.removeprefix('emission.')}{place.tolist() or ''}"
            yield f"{label} on {where}", value[:, *place]


def _estimates(emission: AbstractEmission) -> Iterator[Row]:
    for factor, context in zip(emission.factors(), emission.contexts(), strict=True):
        for label, row in factor.estimates():
            values = _without_noise(row) if label.startswith("P(") else np.asarray(row)
            yield f"{context}: {label}" if context else label, values


def _without_noise(row: Float[ArrayLike, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return np.where(np.asarray(row) < _NEGLIGIBLE, 0, row)


def _cell(value: str | float) -> str:
    return _printable(value) if isinstance(value, str) else f"{float(value):.4g}"


def _printable(text: str) -> str:
    """Return the text with any line break or terminal control code spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _width(text: str) -> int:
    """Return how many of a terminal's columns the text fills."""
    return sum(
        2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text
    )
