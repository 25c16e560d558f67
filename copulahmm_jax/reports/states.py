"""The hidden states, described by what is measured in them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from copulahmm_jax.model.classes import CLASS, LatentClasses, describe_classes
from copulahmm_jax.plot.fitted import Fitted
from copulahmm_jax.plot.variables import Values, Variable
from copulahmm_jax.reports.blocks import Block, Cell, Finding, exact, listed, percent, share, table
from copulahmm_jax.reports.study import Study, Version

Weights = Float[np.ndarray, "rows hidden"]
# A sentence names up to so many columns, if the states explain this share of their ranks' variance.
_MAX_TRAITS, _TELLING = 3, 0.02
_MAX_LEVELS, _MAX_COLUMNS = 12, 60
# The sentences of more states than this are too many for a summary.
_FEW_STATES = 8


class _Profile(NamedTuple):
    """One column in each state."""

    rows: list[list[str | Cell]]
    traits: list[str]
    """What to say of it in each state."""
    separation: float


def states(study: Study) -> Iterator[Block]:
    """Yield a table of what is measured in each state, and a sentence on each."""
    if isinstance(study.model, LatentClasses):
        yield from _classes(study)
    for version in study.versions("emission"):
        fitted, weights = _weights(study, version)
        shares = weights.sum(0) / weights.sum()
        variables = fitted.measured[:_MAX_COLUMNS]
        profiles = [_profile(study, fitted, variable, weights) for variable in variables]
        cells = study.states[: study.model.n_states]
        rows = [["Share of visits", *map(percent, shares)]]
        rows += [row for profile in profiles for row in profile.rows]
        note = (
            "The median over its quartiles, or the share of visits, among the recorded values. A "
            "visit counts towards each state by its probability of being in it."
        )
        note += " A column with censored values shows the fitted distribution." * any(
            _is_censored(fitted, variable) for variable in variables
        )
        note += f" These are the first {_MAX_COLUMNS} columns." * (fitted.measured != variables)
        caption = "What is measured in each state" if profiles else "Visits in each state"
        yield table(caption + version.where, ["", *cells], rows, note * bool(profiles))

        telling = sorted(profiles, key=lambda profile: -profile.separation)[:_MAX_TRAITS]
        telling = [profile for profile in telling if profile.separation >= _TELLING]
        for state, cell in enumerate(cells if telling and len(cells) <= _FEW_STATES else ()):
            traits = listed([trait for p in telling if (trait := p.traits[state])])
            size = f"holds {percent(shares[state])} of the visits"
            yield Finding(
                f"{cell.text.capitalize()}{version.where} {size}"
                + f", with {traits}" * bool(traits)
                + ".",
                cell.colour,
            )


def _classes(study: Study) -> Iterator[Block]:
    """Yield the table of how many subjects each latent class has, and how surely."""
    probs, weight = study.class_probabilities, study.fitted.panel.weight
    rows = []
    for number, own in enumerate(probs.T):
        is_chosen = probs.argmax(1) == number
        certainty = f"{own[is_chosen].mean():.2f}" if is_chosen.any() else ""
        sizes = (share(weight @ each, weight.sum()) for each in (own, is_chosen))
        rows.append([f"{CLASS} {number}", *sizes, certainty])
    header = ["", "Expected subjects", "Subjects likeliest in it", "Their mean probability"]
    yield table("The latent classes", header, rows, "A subject stays in one class throughout.")
    shares = listed([percent(size) for size in weight @ probs / weight.sum()], 10)
    yield Finding(f"{describe_classes(study.model)[0]}. They hold {shares} of the subjects.")


def _weights(study: Study, version: Version) -> tuple[Fitted, Weights]:
    """Return a model beside the data, and how much each visit counts towards each of its states."""
    fitted, in_class = study.fitted, 1.0
    if version.number is not None:
        in_class = study.class_probabilities[fitted.panel.subject, version.number, None]
        fitted = Fitted.of(version.model, fitted.panel)
    return fitted, fitted.weights * fitted.is_visit[:, None] * in_class


def _is_censored(fitted: Fitted, variable: Variable) -> bool:
    sides = variable.sides(fitted.panel)
    return sides is not None and bool(sides[fitted.weights.any(1)].any())


def _profile(study: Study, fitted: Fitted, variable: Variable, weights: Weights) -> _Profile:
    """Return the quartiles of a column in each state, or the shares of its levels."""
    name, values = study.named(variable.name), variable.read(fitted.panel)
    if _is_censored(fitted, variable):
        # The recorded values alone would be too small, or too large.
        draws = fitted.draws(np.ones(len(values), bool))
        values, weights = (
            draws.of(variable),
            np.eye(weights.shape[1])[draws.states] * weights.sum(0),
        )
    order = np.argsort(values)[: np.isfinite(values).sum()]
    values, weights = values[order], weights[order]
    is_seen = weights.sum(0) > 1e-6 * weights.sum()
    if not is_seen.any():
        return _Profile([], [""] * len(is_seen), 0.0)
    shares = weights / np.where(is_seen, weights.sum(0), 1)
    mean_ranks, separation = _ranks(values, weights, shares)
    if variable.levels:
        return _by_level(name, variable.levels, values, shares, is_seen, separation)
    quartiles = [values[np.searchsorted(s.cumsum(), [0.25, 0.5, 0.75]) % len(s)] for s in shares.T]
    cells, traits = [], []
    for (low, median, high), rank, seen in zip(quartiles, mean_ranks, is_seen, strict=True):
        others = mean_ranks[is_seen]
        word = "lowest" if rank == others.min() else "highest" if rank == others.max() else ""
        word = word.replace("est", "er") if len(others) == 2 else word
        trait = f"the {word} {name}" if word else f"an intermediate {name}"
        cells.append(
            Cell(exact(median), f"{exact(low)} to\N{NO-BREAK SPACE}{exact(high)}") if seen else ""
        )
        traits.append(f"{trait} (median {exact(median)})" if seen else "")
    return _Profile([[name, *cells]], traits, separation)


def _ranks(values: Values, weights: Weights, shares: Weights) -> tuple[np.ndarray, float]:
    """Return each state's mean rank of sorted values, and the share of variance that these hold."""
    first, last = (np.searchsorted(values, values, side) for side in ("left", "right"))
    ranks = (first + last) / 2
    ranks -= np.average(ranks, weights=weights.sum(1))
    means, total = ranks @ shares, ranks**2 @ weights.sum(1)
    return means, float(means**2 @ weights.sum(0) / total) if total > 0 else 0.0


def _by_level(
    name: str,
    levels: tuple[str, ...],
    codes: Values,
    shares: Weights,
    is_seen: np.ndarray,
    separation: float,
) -> _Profile:
    """Return the shares of the commonest levels or, of two, of the second."""
    probs = np.array([np.bincount(codes.astype(int), s, len(levels)) for s in shares.T]).round(12)
    is_pair = len(levels) == 2
    shown = [1] if is_pair else np.sort(np.argsort(-probs.sum(0), kind="stable")[:_MAX_LEVELS])
    names = [name if levels == ("0", "1") else f"{name} = {level}" for level in levels]
    rows: list[list[str | Cell]] = [
        [
            names[level],
            *(percent(p) * bool(s) for p, s in zip(probs[:, level], is_seen, strict=True)),
        ]
        for level in shown
    ]
    told = np.ones(len(probs), int) if is_pair else probs.argmax(1)
    traits = [
        f"{names[level]} in {percent(own[level])}" * bool(seen)
        for own, level, seen in zip(probs, told, is_seen, strict=True)
    ]
    # Levels need have no order, so take the one that tells the states apart best.
    weights = shares.sum(0) / shares.sum()
    overall = weights @ probs
    by_level = weights @ (probs - overall) ** 2 / np.maximum(overall * (1 - overall), 1e-12)
    return _Profile(rows, traits, separation if is_pair else float(by_level.max()))
