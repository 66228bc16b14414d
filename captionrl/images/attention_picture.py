"""Draws where a model looked for each word."""

import math
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from captionrl.errors import UserError, unknown
from captionrl.features import FINE, GRID
from captionrl.images.loading import load_image
from captionrl.policies.explanation import Explanation
from captionrl.runtime.files import atomic_write

WORDS_PER_ROW = 7
PANEL_INCHES = 1.8
LEVEL_LABELS = {FINE: "stage before last", GRID: "last stage"}
FORMATS = ("png", "jpg", "jpeg", "pdf", "svg")


def draw_explanation(image: Path, explanation: Explanation, output: Path) -> None:
    if not explanation.attention:
        raise UserError("This model's decoder has no attention. Use one such as attention, topdown or haf.")
    kind = output.suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise unknown("picture format", kind, FORMATS)
    if output.exists() and output.samefile(image):
        raise UserError(f"{output} is the image itself. Name another file with -o.")
    with atomic_write(output) as file:
        explanation_figure(load_image(image), explanation).savefig(file, format=kind)


def explanation_figure(image: Image.Image, explanation: Explanation) -> Figure:
    """A column per word and a row per level. The image is dark where the model did not look."""
    image = image.copy()
    image.thumbnail((256, 256))
    words, levels = len(explanation.tokens), len(explanation.attention)
    columns, rows = min(words, WORDS_PER_ROW), levels * math.ceil(words / WORDS_PER_ROW)
    height = rows * (PANEL_INCHES * min(1.5, image.height / image.width) + 0.2) + 0.5
    figure = Figure((max(columns, 3) * PANEL_INCHES, height), layout="constrained")
    figure.suptitle(explanation.caption, parse_math=False, wrap=True)
    for position, token in enumerate(explanation.tokens):
        word_row, column = divmod(position, WORDS_PER_ROW)
        for depth, (level, weights) in enumerate(explanation.attention.items()):
            axes = figure.add_subplot(
                rows, columns, (word_row * levels + depth) * columns + column + 1, xticks=[], yticks=[]
            )
            attention_map = weights[position].float().unflatten(0, (math.isqrt(weights.shape[1]), -1))
            axes.imshow(image)
            shade = attention_map.new_zeros(*attention_map.shape, 4)
            shade[..., 3] = 0.85 * (1 - attention_map / attention_map.max())
            axes.imshow(shade.numpy(), extent=axes.images[0].get_extent(), interpolation="bilinear")
            if column == 0:
                axes.set_ylabel(LEVEL_LABELS.get(level, level), fontsize=9)
            if depth == 0:
                weight = f"  {explanation.word_weights[position]:.2f}" if explanation.word_weights else ""
                axes.set_title(token + weight, parse_math=False)
    return figure
