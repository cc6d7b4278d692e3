"""The parts of a report page, and their rendering as HTML. This module does not import torch."""

import io
import math
from base64 import b64encode
from collections.abc import Callable, Hashable, Iterable, Sequence
from importlib.resources import files
from typing import NamedTuple

import jinja2
from PIL import Image

THUMBNAIL_SIZE = 128
JPEG_QUALITY = 70


class Statistic(NamedTuple):
    title: str
    value: str
    detail: str = ""


class Card(NamedTuple):
    """One or two groups of images, which are identified by their keys, with a caption."""

    title: str
    text: str
    left: Sequence[Hashable]
    right: Sequence[Hashable] = ()


class Chart(NamedTuple):
    """A line through `points`, whose y values are percentages."""

    x_title: str
    y_title: str
    points: list[tuple[float, float]]
    x_ticks: Sequence[float] = (0, 20, 40, 60, 80, 100)
    is_logarithmic: bool = False
    has_diagonal: bool = False

    @property
    def y_ticks(self) -> range:
        lowest = 0 if self.has_diagonal else min(y for _, y in self.points)
        step = 5 if lowest >= 75 else 10 if lowest >= 40 else 20
        return range(min(90, int(lowest // step * step)), 101, step)

    def locate_x(self, x: float) -> float:
        """Return the position of `x` between the first and the last tick, from 0 to 1."""
        values = (x, self.x_ticks[0], self.x_ticks[-1])
        x, first, last = map(math.log, values) if self.is_logarithmic else values
        return (x - first) / (last - first) if last > first else 0.5

    def locate_y(self, y: float) -> float:
        return (y - self.y_ticks[0]) / (100 - self.y_ticks[0])


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric_columns: Sequence[int] = ()


class Section(NamedTuple):
    title: str
    text: str
    cards: Sequence[Card] = ()
    chart: Chart | None = None
    table: Table | None = None


class Page(NamedTuple):
    title: str
    subtitle: str
    statistics: list[Statistic]
    warnings: list[str]
    sections: list[Section]


def render_page[Key: Hashable](
    page: Page, load_images: Callable[[list[Key]], Iterable[tuple[Key, Image.Image]]]
) -> str:
    """Return `page` as HTML with no script and no external resource. All text is escaped.

    `load_images` yields the image of each of the cards' keys, unless it is unavailable.
    """
    cards = [card for section in page.sections for card in section.cards]
    keys = list(dict.fromkeys(key for card in cards for key in (*card.left, *card.right)))
    thumbnails = {key: _encode_thumbnail(image) for key, image in load_images(keys)}  # type: ignore[arg-type]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(files(__package__).joinpath("page.j2").read_text("utf-8"))
    return template.render(page=page, thumbnails=thumbnails)


def _encode_thumbnail(image: Image.Image) -> str:
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.save(content := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return f"data:image/jpeg;base64,{b64encode(content.getvalue()).decode()}"
