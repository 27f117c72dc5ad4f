"""Text formats for anchors: the tutorials' anchors.txt, and the files that `--anchors` accepts."""

import re

import numpy as np

from yolobatch.config.text import decode_config_file
from yolobatch.config.yaml_file import parse_yaml
from yolobatch.errors import UserError

MAX_ANCHORS, MAX_ANCHOR_PX = 256, 100_000


def format_anchors_txt(anchors: list[list[float]], mean_iou: float) -> str:
    ratios = sorted(round(width / height, 2) for width, height in anchors)
    return f"Best Accuracy = {mean_iou:.2%}\nBest Anchors = {anchors}\nBest Ratios = {ratios}\n"


def parse_anchors(data: bytes, source_name: str) -> np.ndarray:
    """Parse anchors (n, 2) from an anchors.json, an anchors.txt, a model YAML, or plain numbers."""
    text = decode_config_file(data, source_name)
    if re.search(r"""(?m)^anchors\s*:|"anchors"\s*:""", text):
        text = str(parse_yaml(text.expandtabs().encode(), source_name).get("anchors"))
    elif match := re.search(r"(?is)anchors\s*=\s*(.*?)(?:\n[^\S\n]*[a-z]|\Z)", text):
        text = match[1]
    tokens = [word for word in re.split(r"""[\s,;x\[\]()'"]+""", re.sub("# .*", "", text)) if word not in ("", "-")]
    try:
        numbers = np.array(tokens, float)
    except ValueError as error:
        raise UserError(f"{source_name} must hold anchors as pairs of width and height: {error!s:.200}.") from None
    if not len(numbers) or len(numbers) % 2 or not (np.isfinite(numbers) & (numbers > 0)).all():
        raise UserError(
            f"{source_name} must hold anchors as pairs of positive numbers, but has {', '.join(tokens[:40]):.400}."
        )
    if len(numbers) > 2 * MAX_ANCHORS or numbers.max() > MAX_ANCHOR_PX:
        raise UserError(
            f"{source_name} is over the limit of {MAX_ANCHORS} anchors, with sides of up to {MAX_ANCHOR_PX:,} px."
        )
    if numbers.max() <= 1:
        raise UserError(f"{source_name} gives anchors as fractions. Multiply them by --img-size, to get pixels.")
    return numbers.reshape(-1, 2)
