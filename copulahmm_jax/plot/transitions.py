"""The chain as a diagram."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from copulahmm_jax.analysis.summaries import checked_covariates
from copulahmm_jax.data.panel import TIME
from copulahmm_jax.data.places import counted
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.model.at_covariates import transition_matrices
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.stays import Stays
from copulahmm_jax.model.unrolling import memoryless
from copulahmm_jax.parameters.regression import at_centre, has_random_effects, regressions_of
from copulahmm_jax.plot import style
from copulahmm_jax.plot.durations import UNKNOWN, VISITS, Unit, unit_of
from copulahmm_jax.plot.fitted import Fitted, Source, model_of
from copulahmm_jax.plot.variables import level_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Point = Float[np.ndarray, "2"]
Curve = Float[np.ndarray, "points 2"]

_BEND = 0.12
_MAX_ARROWS = 20
# A move with less than this share of the largest one has, in effect, run to 0.
_NEGLIGIBLE = 1e-4


def transitions(
    source: Source,
    *,
    at: Mapping[str, ArrayLike] | None = None,
    threshold: float | None = None,
    unit: str | None = None,
    labels: style.Labels = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """Draw the states, joined by arrows with each transition's probability or rate.

    A state shows its probability of staying, or its mean stay. Where stays are not memoryless,
    an arrow has the probability that a stay ends with that move.

    Args:
        source: A fit, or a complete model.
        at: The values of the covariates, as for `model.at`. By default their terms' means.
        threshold: Smaller moves get no arrow. By default the 20 largest do, and each state's
            largest way in and way out.
        unit: The unit of the model's time, such as "days", from which rates and stays are converted
            to suit their size. By default it is read from dates, or from the time column's name.
        labels: What to write in place of an endpoint's name.
        ax: The axes to draw on.
    """
    model, notes = model_of(source), []
    if isinstance(model.transitions, tuple):
        raise ModelError("Each latent class has its own moves. Pass one of `model.classes`.")
    model = model.template
    chain, terms = model.transitions, []
    if at:
        checked_covariates(model, {name: at[name] for name in at if name != TIME})
        terms = [regression.terms_at(at)[None] for regression in regressions_of(chain)]
        shown = [f"{style.named(n, labels)} = {level_text(at[n])}" for n in at if n != TIME]
        notes.append(f"at {', '.join(shown)}" * bool(shown))
    elif regressions := regressions_of(chain):
        chain = at_centre(chain)
        is_centred = all(regression.design.is_learned for regression in regressions)
        where = "at the covariates' means" if is_centred else "at covariates of 0"
        notes.append(where * any(regression.design.columns for regression in regressions))
    if has_random_effects(model.transitions):
        notes.append("for a typical subject, whose random effects are 0")
    (matrix,) = transition_matrices(memoryless(model.replace(transitions=chain)), terms)
    colours = style.state_colours(model)
    stays = Stays.of(matrix, model.state_map)
    is_markov = model.state_map.is_identity and not chain.counts_ages
    step = _unit_of(source, unit, labels) if chain.is_timed else VISITS
    details = [_lasting(mean, step) for mean in stays.mean]
    stays_in = ", and mean stays" + " in units of time" * (step == UNKNOWN)
    if is_markov and chain.is_timed:
        factor, per = step.for_rates(matrix)
        what, matrix = f"Rates {per}{stays_in}", factor * matrix
    elif not is_markov:
        what = f"Probabilities of the next state{stays_in}"
        matrix = np.pad(stays.following, ((0, len(model.endpoints)), (0, 0)))
    else:
        what, kept = "Probabilities per visit", matrix.diagonal()
        details = [f"stays {_probability(p)}" if p > _NEGLIGIBLE else "stays 0" for p in kept]
    np.fill_diagonal(matrix, 0)
    is_drawn = _largest(matrix) if threshold is None else (matrix >= threshold) & (matrix > 0)
    if (left_out := matrix[~is_drawn & (matrix > _NEGLIGIBLE * matrix.max())]).size:
        count, largest = len(left_out), left_out.max()
        notes.append(f"not drawn: {counted(count, 'move')} of {largest:.2g} or less")

    count = len(matrix)
    places, radius = _places(count), min(0.25, 1.5 / count)
    height = np.ptp(places[:, 1]) + 2 * radius + 0.3
    inches = 1.7 + 0.06 * min(count, 14)
    is_own = ax is None
    ax = ax or style.new_panels(size=(3.3 * inches, height * inches + 0.6))[0]
    # On axes smaller than its own, the text shrinks with the circles.
    room = np.array(ax.bbox.size) / ax.figure.dpi / (2.7 + 2 * radius, height)
    zoom = 1 if is_own else min(room.min() / inches * 1.25, 1)
    arrows = {
        (i, j): _outside(_route(places, radius, i, j, bool(is_drawn[j, i])), radius + 0.015)
        for i, j in np.argwhere(is_drawn).tolist()
    }
    taken: list[Point] = []
    for (i, j), curve in sorted(arrows.items(), key=lambda item: -matrix[item[0]]):
        _draw_arrow(ax, curve, colours[i], np.sqrt(matrix[i, j] / matrix.max()))
        others = [other for other in arrows.values() if other is not curve]
        taken.append(_label_place(curve, others, taken))
        text = (_rounded if chain.is_timed and is_markov else _probability)(float(matrix[i, j]))
        box = {"boxstyle": "round,pad=0.18", "facecolor": "white", "edgecolor": colours[i]}
        x, y = taken[-1]
        ax.text(x, y, text, size=8 * zoom**0.5, ha="center", va="center", bbox=box, zorder=4)
    _draw_states(ax, model, places, radius, details, labels, zoom)
    style.title(ax, what)
    ax.set(xlim=(-1.35 - radius, 1.35 + radius), aspect="equal", xticks=[], yticks=[])
    ax.set_ylim(places[:, 1].min() - radius - 0.15, places[:, 1].max() + radius + 0.15)
    ax.set_xlabel("; ".join(filter(None, notes)), color=style.MUTED, size="small", **style.VERBATIM)
    ax.spines[:].set_visible(False)
    return style.figure_of(ax)


def _unit_of(source: Source, stated: str | None, labels: style.Labels) -> Unit:
    if stated is not None:
        return Unit.named([stated])
    if isinstance(source, Fitted):
        return source.unit(labels)
    roles = source.roles if isinstance(source, Fit) else None
    return unit_of(model_of(source), (roles or {}).get("time"), labels)


def _lasting(mean: float, step: Unit) -> str:
    if mean == np.inf:
        return "absorbs"
    unit = step.suited(mean)
    length = _rounded(mean / unit.size)
    return f"lasts {length}" if unit == UNKNOWN else f"{length} {unit.name}"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if 9.95 <= value < 1e5 else f"{value:#.2g}"


def _probability(value: float) -> str:
    """Format a probability with enough digits to tell it from 0 and from 1."""
    return _rounded(value) if value < 0.01 else f"{value:.{3 if 0.99 < value < 0.9995 else 2}f}"


def _largest(matrix: Float[np.ndarray, "states states"]) -> np.ndarray:
    """Return which transitions get an arrow: the largest, and each state's main way in and out."""
    cut = np.sort(matrix.ravel())[-_MAX_ARROWS:][0]
    is_main = (matrix == matrix.max(0)) | (matrix == matrix.max(1, keepdims=True))
    return ((matrix >= cut) | is_main) & (matrix > _NEGLIGIBLE * matrix.max())


def _places(count: int) -> Float[np.ndarray, "states 2"]:
    """Return the states' positions: clockwise on an ellipse, from the left."""
    if count <= 2:
        return np.array([[-0.85, 0], [0.85, 0]][:count]) * (count - 1)
    angles = np.pi - 2 * np.pi * (np.arange(count) + 0.5 * (count <= 4)) / count
    if count == 3:
        angles = np.radians([150, 30, -90])
    return np.stack([1.3 * np.cos(angles), np.sin(angles)], 1) * (1 if count > 4 else 0.9)


def _route(places: Curve, radius: float, i: int, j: int, is_two_way: bool) -> Curve:
    """Return an arrow's curve. It bends left if another comes back, and inwards around a state."""
    start, end, others = places[i], places[j], np.delete(places, [i, j], 0)
    middle, across = (start + end) / 2, (end - start)[::-1] * (-1, 1)
    aside = is_two_way * (_BEND * across / np.hypot(*across) + 0.04 * across)
    for pull in np.linspace(0, 1, 11):
        control = (1 - pull) * middle
        both = np.vstack([_arc(start, control + side * aside, end) for side in (1, -1)])
        if (np.linalg.norm(both[:, None] - others, axis=2) > radius + 0.08).all():
            return _arc(start, control + aside, end)
    return _arc(start, middle + aside, end)


def _arc(start: Point, control: Point, end: Point) -> Curve:
    """Return points along a quadratic Bézier curve."""
    t = np.linspace(0, 1, 200)[:, None]
    return (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end


def _outside(curve: Curve, radius: float) -> Curve:
    """Return the part of a curve that lies outside the circles at its two ends."""
    return curve[(np.linalg.norm(curve[:, None] - curve[[0, -1]], axis=2) > radius).all(1)]


def _label_place(curve: Curve, others: list[Curve], taken: list[Point]) -> Point:
    """Return the point near an arrow's middle that is clearest of other labels and arrows."""
    along = np.linspace(0.15, 0.75, 25)
    spots = curve[(along * len(curve)).astype(int)]

    def clearance(points: list[np.ndarray], enough: float) -> np.ndarray:
        offsets = (spots[:, None] - np.vstack([np.full(2, np.inf), *points])) * (0.6, 1)
        return np.minimum(np.linalg.norm(offsets, axis=2).min(1) / enough, 1)

    score = 3 * clearance(taken, 0.13) + clearance(others, 0.08) - 0.3 * abs(along - 0.45)
    return spots[score.argmax()]


def _draw_arrow(ax: "Axes", curve: Curve, colour: style.RGB, size: float) -> None:
    from matplotlib.patches import FancyArrowPatch
    from matplotlib.path import Path

    # Matplotlib fits a head to one quadratic curve, so give it the one through these points.
    start, end = curve[0], curve[-1]
    control = 2 * (curve[len(curve) // 2] + curve[(len(curve) - 1) // 2]) / 2 - (start + end) / 2
    width = 0.5 + 4 * size
    shape = f"simple,tail_width={width},head_width={5 + 1.6 * width},head_length={6 + width}"
    path = Path([start, control, end], [Path.MOVETO, Path.CURVE3, Path.CURVE3])
    ax.add_patch(FancyArrowPatch(path=path, arrowstyle=shape, color=colour, linewidth=0))


def _draw_states(
    ax: "Axes",
    model: HMM,
    places: Curve,
    radius: float,
    details: list[str],
    labels: style.Labels,
    zoom: float,
) -> None:
    from matplotlib.patches import Circle

    states = zip(model.state_names, places, style.state_colours(model), strict=True)
    for state, (name, (x, y), colour) in enumerate(states):
        ax.add_patch(Circle((x, y), radius, color=colour, zorder=3))
        look: style.Keywords = {"color": style.ink_on(colour), "ha": "center", "va": "center"}
        look |= {"zorder": 5, **style.VERBATIM}
        if state < model.n_states:
            ax.text(
                x, y + 0.25 * radius, name, size=zoom * min(60 * radius, 13), weight="bold", **look
            )
            ax.text(x, y - 0.35 * radius, details[state], size=zoom * min(42 * radius, 9), **look)
        else:
            # A long name runs past the circle, on a band of the same colour.
            band = {"boxstyle": "round,pad=0.1", "color": colour}
            name = style.wrapped(style.named(name, labels), 12)
            size = np.clip(330 * radius / max(map(len, name.split("\n"))), 7, 11)
            ax.text(x, y, name, size=zoom * size, weight="bold", bbox=band, **look)
