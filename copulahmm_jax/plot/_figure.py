"""Imported on first use, since it loads matplotlib."""

import io

from matplotlib.figure import Figure


class StandaloneFigure(Figure):
    """Shows in a notebook even if pyplot has never been used there."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()
