"""The one look of all figures, set on each artist so that rcParams stay the user's."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.hmm import HMM

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.typing import ColorType

Panels: TypeAlias = "Axes | Sequence[Axes] | np.ndarray | None"
# What to write in place of a column's name.
Labels: TypeAlias = Mapping[str, str] | None
# Keyword arguments for matplotlib, whose types differ from one key to the next.
Keywords: TypeAlias = dict[str, Any]
RGB: TypeAlias = tuple[float, float, float]

# Six of Okabe and Ito's colours and two dark ones, which stay apart under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#661100")
ENDPOINT_COLOURS = ("#222222", "#8C8C8C", "#C8C8C8", "#555555")
MARKERS = ("o", "s", "^")
# Light where the value is small.
COLOUR_MAP = "cividis_r"
MUTED = "#666666"
FAINT = "#E4E4E4"
OBSERVED = "#CFCFCF"
MAX_PANELS = 12
# With more states than this no legend or diagram can be read.
MAX_STATES = 24
# For the user's own text, in which $ and _ are only characters.
VERBATIM: Keywords = {"parse_math": False, "usetex": False}


def new_panels(
    count: int = 1, size: tuple[float, float] = (6.4, 4.2), per_row: int = 3
) -> list["Axes"]:
    """Return `count` axes on a new figure, each of `size` inches."""
    from copulahmm_jax.plot._figure import StandaloneFigure

    rows, columns = -(-count // per_row), min(count, per_row)
    figure = StandaloneFigure((size[0] * columns, size[1] * rows), layout="constrained")
    return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def panels(ax: Panels, count: int, size: tuple[float, float], per_row: int = 3) -> list["Axes"]:
    """Return the user's axes, or new ones."""
    if ax is None:
        return new_panels(count, size, per_row)
    if len(axes := list(np.ravel(np.array(ax)))) != count:
        raise ValueError(f"This plot has {count} panels, but `ax` holds {len(axes)} axes.")
    return axes


def grid(ax: Panels, count: int, size: tuple[float, float], per_row: int) -> list["Axes"]:
    """Return `panels` in rows that are about equally full. One or two alone are drawn larger."""
    rows, zoom = -(-count // per_row), 1.5 if count == 1 else 1.25 if count == 2 else 1
    return panels(ax, count, (zoom * size[0], zoom * size[1]), -(-count // rows))


def shared_labels(axes: Sequence["Axes"], x_label: str, y_label: str, is_own: bool) -> None:
    """Label the axes. On a figure that `is_own`, only the outer panels get the labels."""
    per_row = axes[0].get_gridspec().ncols if is_own else 1  # pyright: ignore[reportOptionalMemberAccess]
    for place, ax in enumerate(axes):
        ax.set_xlabel(x_label * (not is_own or place >= len(axes) - per_row), **VERBATIM)
        ax.set_ylabel(y_label * (place % per_row == 0), **VERBATIM)


def state_colours(model: HMM) -> list[RGB]:
    """Return a colour for each state and endpoint. Past eight states they come again, paler."""
    from matplotlib.colors import to_rgb

    if (count := len(model.state_names)) > MAX_STATES:
        raise ModelError(f"A plot can show {MAX_STATES} states, and this model has {count}.")
    tints = [1 - (1 - np.array(to_rgb(c))) * depth for depth in (1, 0.55, 0.25) for c in COLOURS]
    ends = [to_rgb(ENDPOINT_COLOURS[e % len(ENDPOINT_COLOURS)]) for e in range(count)]
    return [*((r, g, b) for r, g, b in tints[: model.n_states]), *ends][:count]


def state_labels(model: HMM, labels: Labels = None) -> list[str]:
    """Return the name to show for each state and endpoint."""
    ends = [named(endpoint.column, labels) for endpoint in model.endpoints]
    return [f"state {k}" for k in range(model.n_states)] + ends


def named(column: str, labels: Labels) -> str:
    """Return what to write for a column."""
    return (labels or {}).get(column, column)


def state_patches(model: HMM, labels: Labels = None) -> list["Artist"]:
    """Return a legend entry for each state and endpoint."""
    return list(map(patch, state_labels(model, labels), state_colours(model)))


def patch(label: str, colour: "ColorType", **look: object) -> "Artist":
    """Return a legend entry for an area."""
    from matplotlib.patches import Patch

    area = Patch(facecolor=colour, label=label)
    area.set(**look)
    return area


def wrapped(text: str, width: int) -> str:
    """Wrap text into at most three lines, so that a long name does not squeeze the panels."""
    return text if len(text) <= width else textwrap.fill(text, width, max_lines=3, placeholder="…")


def ink_on(colour: RGB) -> str:
    """Return the colour of text that can be read on this background."""
    return "black" if np.dot(colour, (0.3, 0.59, 0.11)) > 0.5 else "white"


def legend(axes: Sequence["Axes"], entries: Sequence["Artist"], is_own: bool) -> None:
    """Add a legend: below a figure that `is_own`, and else beside the last of the `axes`."""
    look: Keywords = {"frameon": False, "fontsize": "small", "handlelength": 1.4}
    # Matplotlib hides a label that starts with "_", so the words go in afterwards.
    placeholders = [" "] * len(entries)
    labels = [wrapped(str(entry.get_label()), 40) for entry in entries]
    if is_own:
        figure = figure_of(axes[0])
        per_row = max(int(figure.get_figwidth() / (0.5 + 0.065 * max(map(len, labels)))), 1)
        rows = -(-len(entries) // per_row)
        look |= {"ncols": -(-len(entries) // rows), "columnspacing": 1.2}
        box = figure.legend(entries, placeholders, loc="outside lower center", **look)
        figure.set_figheight(figure.get_figheight() + 0.2 * rows)
    else:
        box = axes[-1].legend(
            entries, placeholders, loc="upper left", bbox_to_anchor=(1, 1), **look
        )
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, **VERBATIM)


def key(label: str, colour: "ColorType" = "black", **look: object) -> "Artist":
    """Return a legend entry for a line or a marker."""
    from matplotlib.lines import Line2D

    line = Line2D([], [], color=colour, label=label)
    line.set(**look)
    return line


def title(ax: "Axes", text: str) -> None:
    """Set a panel's title, with the text taken literally."""
    ax.set_title(text, fontsize="medium", **VERBATIM)


def whole_ticks(ax: "Axes", x: np.ndarray) -> None:
    """Put the x axis's ticks on whole numbers, if all of `x` are whole."""
    ax.locator_params("x", integer=not (x % 1).any(), min_n_ticks=1)


def figure_of(ax: "Axes") -> "Figure":
    """Return the whole figure, also for axes in a subfigure."""
    return cast("Figure", ax.figure.figure)


def dress(ax: "Axes", x_label: str, y_label: str, grid: bool = True) -> None:
    """Label a panel's axes, and give it the common frame and grid."""
    ax.set_xlabel(x_label, **VERBATIM)
    ax.set_ylabel(y_label, **VERBATIM)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    if grid:
        ax.grid(color=FAINT, linewidth=0.6)
    else:
        ax.grid(False)
