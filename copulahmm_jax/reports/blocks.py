"""What a page is made of. All text is plain here, and the template escapes it."""

import base64
import io
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, SupportsFloat, TypeAlias

import numpy as np

from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.plot import style

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_ROWS = 500
_DPI = 160
# A figure's inch on the page, in CSS pixels.
_INCH = 92

Record: TypeAlias = Mapping[Hashable, Any]
"""One row of a pandas table, whose columns have different types."""


class Cell(NamedTuple):
    """One cell of a table."""

    text: str
    detail: str = ""
    """A smaller, second line."""
    colour: str = ""
    """The colour of the state that the cell names, if any."""
    span: int = 1


# Any other value would fit as well, so none is shown.
NOT_IDENTIFIED = Cell("?", "not identified")


@dataclass(frozen=True)
class Text:
    """A paragraph."""

    kind: ClassVar[str] = "text"
    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class Code:
    """Preformatted text."""

    kind: ClassVar[str] = "code"
    caption: str
    text: str
    is_folded: bool = False


@dataclass(frozen=True)
class Table:
    """A table, in which the first cell of a row is its label."""

    kind: ClassVar[str] = "table"
    caption: str
    header: list[Cell]
    rows: list[list[Cell]]
    note: str
    is_folded: bool


@dataclass(frozen=True)
class Image:
    """A figure, embedded in the page."""

    kind: ClassVar[str] = "image"
    caption: str
    note: str
    png: str
    """The image in base 64."""
    width: int


@dataclass(frozen=True)
class Finding:
    """A sentence that a section gives to the page's summary."""

    kind: ClassVar[str] = "finding"
    text: str
    colour: str = ""
    """The colour of the state that it is about, if any."""
    is_item: bool = False
    """Whether it is an item under the sentence before."""


@dataclass(frozen=True)
class Verdict:
    """The outcome of one check, which the page's summary repeats."""

    kind: ClassVar[str] = "verdict"
    is_sound: bool | None
    """Whether the check passed, or None if it could not be made."""
    finding: str
    """A short sentence that can stand alone."""
    evidence: str
    remedies: Sequence[tuple[str, str]] = ()
    """What to try, each in words and as a line of code."""


Block: TypeAlias = Text | Code | Table | Image | Finding | Verdict


def table(
    caption: str,
    header: Iterable[str | Cell],
    rows: Sequence[Iterable[str | Cell]],
    note: str = "",
    is_folded: bool = False,
) -> Table:
    """Return a table of text or cells, cut off at `MAX_ROWS` with a note that says so."""

    def cells(row: Iterable[str | Cell]) -> list[Cell]:
        return [cell if isinstance(cell, Cell) else Cell(cell) for cell in row]

    if len(rows) > MAX_ROWS:
        note = f"These are the first {MAX_ROWS} of {len(rows):,} rows. {note}"
    return Table(caption, cells(header), [*map(cells, rows[:MAX_ROWS])], note, is_folded)


def image(caption: str, note: str, draw: Callable[[], "Figure"]) -> Image | Text:
    """Return the figure as an image, or a text that says why it cannot be drawn."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    try:
        figure = draw()
    except (DataError, ModelError) as error:
        return Text(f"{caption}: not drawn. {error}")
    png = io.BytesIO()
    figure.set_dpi(_DPI)
    # `savefig` would go through the figure twice.
    FigureCanvasAgg(figure).print_png(png)
    content = base64.b64encode(png.getvalue()).decode()
    return Image(caption, note, content, round(figure.get_figwidth() * _INCH))


def state_cells(model: HMM, labels: style.Labels = None) -> list[Cell]:
    """Return a cell with the name and colour of each state and endpoint."""
    from matplotlib.colors import to_hex

    names = style.state_labels(model, labels)
    if len(names) > style.MAX_STATES:
        return [*map(Cell, names)]
    pairs = zip(names, style.state_colours(model), strict=True)
    return [Cell(label, colour=to_hex(colour)) for label, colour in pairs]


def interval_cell(row: Record) -> Cell:
    """Return an estimate over its interval, with enough digits to tell the two ends apart."""
    estimate = row["estimate"]
    if math.isnan(row.get("lower", math.nan)) or row["lower"] == row["upper"]:
        return Cell(number(estimate, 4))
    if not row["identified"]:
        return NOT_IDENTIFIED
    width = row["upper"] - row["lower"]
    is_narrow = 0 < width < abs(estimate) < math.inf
    digits = min(max(int(2.5 + math.log10(abs(estimate) / width)), 3), 9) if is_narrow else 3
    return Cell(
        number(estimate, digits) + " †" * bool(row["boundary"]),
        f"{number(row['lower'], digits)} to\N{NO-BREAK SPACE}{number(row['upper'], digits)}",
    )


def percent_cell(row: Record) -> Cell:
    """Return a probability over its interval, as percentages."""
    if math.isnan(row.get("lower", math.nan)) or row["lower"] == row["upper"]:
        return Cell(percent(row["estimate"]))
    if not row.get("identified", True):
        return NOT_IDENTIFIED
    return Cell(
        percent(row["estimate"]) + " †" * bool(row.get("boundary")),
        f"{percent(row['lower'])} to\N{NO-BREAK SPACE}{percent(row['upper'])}",
    )


@np.errstate(divide="ignore", over="ignore")
def transformed(row: Record, function: Callable[[np.ndarray], np.ndarray]) -> Record:
    """Return an estimate and its interval under a function that only rises, or only falls."""
    values = function(np.array([row.get(key, np.nan) for key in ("estimate", "lower", "upper")]))
    return {**row, "estimate": values[0], "lower": values[1:].min(), "upper": values[1:].max()}


def number(value: SupportsFloat, digits: int = 3) -> str:
    """Format a number with so many significant digits, and all those before the point."""
    value = float(value)
    if not math.isfinite(value):
        return "" if math.isnan(value) else "∞" if value > 0 else "−∞"
    if value == 0:
        return "0"
    rounded = f"{value:.{digits - 1}e}"
    power = int(rounded.partition("e")[2])
    text = f"{value:,.{max(digits - 1 - power, 0)}f}" if -4 <= power < 12 else rounded
    return text.replace("-", "−")


def decimals(value: float, places: int = 1) -> str:
    """Format a number with so many decimal places, and NaN as nothing."""
    return "" if math.isnan(value) else f"{value:,.{places}f}".replace("-", "−")


def exact(value: float | np.floating) -> str:
    """Format a count, or a value from the data, without trailing zeros."""
    return (
        f"{value:,.0f}".replace("-", "−") if value % 1 == 0 and abs(value) < 1e12 else number(value)
    )


def percent(value: float) -> str:
    """Format a proportion as a percentage that shows 0 or 100 only if it is just that."""
    if math.isnan(value):
        return ""
    if 0 < value < 0.0005 or 0.9995 <= value < 1:
        return "<0.1%" if value < 0.5 else ">99.9%"
    return f"{value:.{int(0 < value < 0.0995 or 0.99 < value < 1)}%}"


def listed(items: Sequence[str], most: int = 5) -> str:
    """Join words as in a sentence, and only count those past the `most`."""
    items = items if len(items) <= most else [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def share(count: float | np.integer, total: float) -> str:
    """Format a count with its percentage of the total."""
    return f"{count:,.0f} ({count / max(total, 1):.1%})"
