"""Finds text that a reader of a figure could not read."""

import itertools
from unittest import mock

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text


def faults(figure):
    """The texts that leave the figure, are smaller than 5.5 points, or overlap another."""
    drawn, draw = {}, Text.draw

    def record(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            drawn[text] = text.get_window_extent(renderer).padded(-0.5)

    canvas = FigureCanvasAgg(figure)
    with mock.patch.object(Text, "draw", record):
        canvas.draw()
    found = [
        text.get_text()
        for text, box in drawn.items()
        if text.get_size() < 5.5 or not all(figure.bbox.contains(*at) for at in box.get_points())
    ]
    # The box around slanted text says little about where its letters are.
    upright = [(text, box) for text, box in drawn.items() if text.get_rotation() % 90 == 0]
    pairs = itertools.combinations(upright, 2)
    return found + [(a.get_text(), b.get_text()) for (a, x), (b, y) in pairs if x.overlaps(y)]
