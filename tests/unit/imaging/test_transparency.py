import io

import pytest
from PIL import Image, ImageOps

from hffsl.imaging.transparency import remove_transparency
from tests.support.images import encode_image, make_drawing

BILEVEL_DRAWING = make_drawing("a", 0)
DRAWING = BILEVEL_DRAWING.resize((96, 96), Image.Resampling.BILINEAR)


def make_layer(color, drawing=DRAWING):
    layer = Image.new("RGBA", drawing.size, color)
    layer.putalpha(ImageOps.invert(drawing))
    return layer


def composite(layer, color):
    return Image.alpha_composite(Image.new("RGBA", layer.size, color), layer).convert("RGB")


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("color", ["white", "ivory", "lightgray", "silver"])
def test_light_strokes_become_black_on_white(color, mode):
    assert remove_transparency(make_layer(color).convert(mode)) == DRAWING.convert("RGB")


def test_white_strokes_with_premultiplied_edges_become_black_on_white():
    layer = Image.merge("RGBA", [ImageOps.invert(DRAWING)] * 4)
    assert remove_transparency(layer) == DRAWING.convert("RGB")


@pytest.mark.parametrize(("mode", "image_format"), [("P", "PNG"), ("P", "GIF"), ("L", "PNG")])
def test_white_strokes_with_transparent_color_key_become_black_on_white(mode, image_format):
    image = ImageOps.invert(BILEVEL_DRAWING).convert(mode)
    layer = Image.open(io.BytesIO(encode_image(image, image_format, transparency=0)))
    assert remove_transparency(layer).tobytes() == BILEVEL_DRAWING.convert("RGB").tobytes()


@pytest.mark.parametrize("color", ["black", "gray", "yellow"])
def test_visible_strokes_are_composited_over_white(color):
    assert remove_transparency(make_layer(color)) == composite(make_layer(color), "white")


@pytest.mark.parametrize(("detail_level", "background"), [(200, "white"), (230, "black")])
def test_white_object_keeps_its_details(detail_level, background):
    layer = Image.new("RGBA", (100, 100))
    layer.paste(BILEVEL_DRAWING.point(lambda value: max(value, detail_level)), (20, 20))
    assert remove_transparency(layer) == composite(layer, background)


def test_alpha_channel_of_zeros_is_ignored():
    layer = DRAWING.convert("RGBA")
    layer.putalpha(0)
    assert remove_transparency(layer) == DRAWING.convert("RGB")
