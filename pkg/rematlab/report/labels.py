"""Names beside points, placed so that they cover neither each other nor any point."""

from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.transforms import Bbox

Point = tuple[float, float]
# Below and to the left of a Pareto front there is nothing else.
_DIRECTIONS = ((-1, 0), (-1, -1), (0, -1), (1, 0), (0, 1), (1, 1), (-1, 1), (1, -1))
# In points.
_DISTANCES, _MARKER_RADIUS = (6.5, 10), 3.2


class PointLabels(Artist):
    """Places its labels as the figure is drawn, since only then is the size of the axes known.

    The earlier labels choose first, and one that finds no room is left out.
    """

    def __init__(
        self, ax: Axes, labels: Sequence[tuple[str, Point]], points: Sequence[Point]
    ) -> None:
        super().__init__()
        self._ax, self._points = ax, points
        self._labels = [
            ax.annotate(text, at, (0, 0), textcoords="offset points", size="small", in_layout=False)
            for text, at in labels
        ]
        # It must come before the labels themselves.
        self.set(zorder=0, in_layout=False)
        ax.add_artist(self)

    def draw(self, renderer: RendererBase) -> None:
        """Move each label to the first free place around its point."""
        radius = renderer.points_to_pixels(_MARKER_RADIUS)
        centers = self._ax.transData.transform(self._points)
        taken = [Bbox([center - radius, center + radius]) for center in centers]
        for label in self._labels:
            label.set_visible(True)
            for distance, (x, y) in ((d, way) for d in _DISTANCES for way in _DIRECTIONS):
                label.set(ha=("center", "left", "right")[x], va=("center", "bottom", "top")[y])
                label.xyann = (x * distance, y * distance)
                box = label.get_window_extent(renderer)
                is_inside = all(self._ax.bbox.contains(*corner) for corner in box.get_points())
                if is_inside and not box.count_overlaps(taken):
                    taken.append(box.padded(1))
                    break
            else:
                label.set_visible(False)
