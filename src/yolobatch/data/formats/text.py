"""Decoding of annotation files as text, XML and JSON, and parsing of their numbers and shapes."""

import functools
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

from lxml import etree

from yolobatch.config.text import decode_text
from yolobatch.data.records import INVALID_XYXY, Xyxy
from yolobatch.errors import InvalidSampleError, describe_placeholder

NOT_UTF8 = "unknown encoding"
UNREADABLE = "unreadable annotation"

_XML_OPTIONS = {"resolve_entities": False, "no_network": True, "remove_comments": True, "remove_pis": True}


def decode_annotation(data: bytes, encoding: str | None) -> str:
    """Decode a dataset's file. `encoding` is the value of `--encoding`, which the error names."""
    try:
        return decode_text(data, encoding)
    except UnicodeError:
        encoding_description = f"neither UTF-8 nor {encoding}" if encoding else "not UTF-8"
        raise InvalidSampleError(
            NOT_UTF8, f"it is {encoding_description}; name its encoding with --encoding, such as gbk or cp1252"
        ) from None


def split_content_lines(text: str) -> list[str]:
    """Return the stripped lines of `text`, without blank lines and comments."""
    return [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("# ")]


def parse_xml(data: bytes, encoding: str | None, override: str | None = None) -> Any:
    try:
        root = etree.fromstring(data.lstrip(), _get_xml_parser(override))
    except etree.XMLSyntaxError as error:
        if override or error.code != etree.ErrorTypes.ERR_INVALID_ENCODING:
            raise _make_unreadable_error(data, error.msg) from None
        return parse_xml(decode_annotation(data, encoding).encode(), encoding, "utf-8")
    if (dtd := root.getroottree().docinfo.internalDTD) is not None and dtd.entities():
        raise InvalidSampleError(UNREADABLE, "it declares XML entities, which are refused")
    return root


@functools.cache
def _get_xml_parser(encoding: str | None) -> Any:
    return etree.XMLParser(encoding=encoding, remove_blank_text=True, collect_ids=False, **_XML_OPTIONS)


def read_root_tag(data: bytes) -> str:
    """Return the normalized tag of an XML file's root element, parsing only the start of `data`."""
    parser = etree.XMLPullParser(["start"], recover=True, **_XML_OPTIONS)
    parser.feed(data[:8192].lstrip())
    return next((normalize_tag(element.tag) for _, element in parser.read_events()), "")


@functools.lru_cache(maxsize=1024)
def normalize_tag(tag: str) -> str:
    """Return `tag` in lower case, without its namespace."""
    return tag.rpartition("}")[2].lower()


def parse_json(data: bytes, encoding: str | None, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(decode_annotation(data, encoding), object_hook=object_hook)
    except (ValueError, RecursionError) as error:
        raise _make_unreadable_error(data, f"not valid JSON: {error}") from None


def has_json_key(data: bytes, key: str) -> bool:
    """Return whether the JSON in `data` contains `key` anywhere, without parsing it."""
    return f'"{key}"' in decode_text(data, strict=False)


def to_text(value: Any) -> str:
    """Return a JSON value as a string that UTF-8 can encode: JSON allows lone surrogates, and UTF-8 does not."""
    return "" if value is None else str(value).encode(errors="replace").decode()


def parse_number(value: Any) -> float:
    """Return `value` as a float, or NaN if it is invalid. A box with a NaN is later dropped and counted."""
    try:
        return float(value)
    except (TypeError, OverflowError):
        return math.nan
    except ValueError:
        return parse_number(value.replace(",", ".")) if "," in value else math.nan


def parse_image_size(width: Any, height: Any) -> tuple[float, float] | None:
    size = parse_number(width), parse_number(height)
    return size if all(0 < side < math.inf for side in size) else None


def compute_bounding_box(coordinates: Iterable[Any]) -> Xyxy:
    """Return the xyxy bounding box of `coordinates` (x, y, x, y, ...), or `INVALID_XYXY` if they are invalid."""
    values = [parse_number(value) for value in coordinates]
    if len(values) < 4 or len(values) % 2 or not all(map(math.isfinite, values)):
        return INVALID_XYXY
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def compute_rotated_bounds(
    x: float, y: float, width: float, height: float, radians: float, ellipse: bool = False
) -> Xyxy:
    """Return the xyxy bounding box of a rectangle or ellipse rotated by `radians` about its centre (`x`, `y`)."""
    if not math.isfinite(radians):
        return INVALID_XYXY
    cos, sin = abs(math.cos(radians)), abs(math.sin(radians))
    extent = math.hypot if ellipse else lambda along, across: along + across
    half_width, half_height = extent(width * cos, height * sin) / 2, extent(width * sin, height * cos) / 2
    return x - half_width, y - half_height, x + half_width, y + half_height


def _make_unreadable_error(data: bytes, reason: str) -> InvalidSampleError:
    return InvalidSampleError(UNREADABLE, describe_placeholder(data) or reason[:300])
