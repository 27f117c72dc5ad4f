"""Template rendering. All user-supplied strings are escaped."""

import base64
from typing import Any

import simplejpeg
from jinja2 import Environment, PackageLoader, StrictUndefined

from yolobatch.imaging.decoding import decode_rgb
from yolobatch.imaging.drawing import COLOURS
from yolobatch.report.captions import build_captions

_ENVIRONMENT = Environment(
    loader=PackageLoader("yolobatch.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals["captions"] = build_captions


def to_data_url(image: bytes, max_side: int) -> str:
    """Return the encoded `image` as a JPEG data URL, downscaled to `max_side`."""
    jpeg = simplejpeg.encode_jpeg(decode_rgb(image, max_side), 75, colorsubsampling="420")
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def render_template(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(colours=COLOURS, **values)
