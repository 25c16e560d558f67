"""The one look of all figures, set on each artist so that rcParams stay the user's."""

from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# From Okabe and Ito's palette, which readers with any colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = ("o", "s", "^")
# Light where the value is small.
COLOUR_MAP = "cividis_r"
MUTED = "#666666"
FAINT = "#E4E4E4"
# For the user's own text, in which $ and _ are only characters.
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_panels(
    count: int = 1, size: tuple[float, float] = (6.4, 4.2), per_row: int = 3
) -> list["Axes"]:
    """Axes on a new figure, each of `size` inches."""
    from copulahmm_jax.plot._figure import StandaloneFigure

    rows, columns = -(-count // per_row), min(count, per_row)
    figure = StandaloneFigure((size[0] * columns, size[1] * rows), layout="constrained")
    return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def figure_of(ax: "Axes") -> "Figure":
    """The whole figure, also for axes in a subfigure."""
    return cast("Figure", ax.figure.figure)


def dress(ax: "Axes", x_label: str, y_label: str, grid: bool = True) -> None:
    ax.set_xlabel(x_label, **VERBATIM)
    ax.set_ylabel(y_label, **VERBATIM)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    if grid:
        ax.grid(color=FAINT, linewidth=0.6)
    else:
        ax.grid(False)
