"""The figure class. This module loads matplotlib, so it is imported on first use."""

import io

from matplotlib.figure import Figure


class StandaloneFigure(Figure):
    """A figure that shows in a notebook even if pyplot has never been used there."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()
