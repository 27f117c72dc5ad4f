"""The model specification, in upstream YOLOv5's YAML format or, for anchor-free models, in Ultralytics' format."""

import importlib.util
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from yolobatch.config.options import ULTRALYTICS_MODELS
from yolobatch.config.yaml_file import check_expanded_size, dump_yaml, parse_yaml, validate_model
from yolobatch.errors import UserError
from yolobatch.models.anchors.files import MAX_ANCHOR_PX
from yolobatch.models.size import ModelScaling, check_layers
from yolobatch.tasks.detect import AnchorDetection, AnchorFreeDetection
from yolobatch.tasks.task import Task

COCO_ANCHORS: list[list[float]] = [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]]

# The allowlist of modules in a model YAML. Those that upstream YOLOv5 also has are equivalent in Ultralytics.
# fmt: off
Module = Literal[
    "Conv", "DWConv", "GhostConv", "Bottleneck", "C3", "C3Ghost", "SPP", "SPPF", "Concat", "nn.Upsample", "Detect",
    "C2", "C2f", "C3k2", "C2PSA",
]
# fmt: on


def _normalize_argument(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_normalize_argument(item) for item in value]
    if isinstance(value, dict):
        raise ValueError("a mapping is not a number, True, False or None")
    if value in (None, "None", "null"):
        return "None"
    if isinstance(value, str) and value not in ("nc", "anchors", "nearest", "bilinear"):
        if re.fullmatch(r"(?i)true|yes|on|false|no|off|[-+]?(\d{1,18}(\.\d*)?|\.\d+)", value):
            value = yaml.safe_load(value)
        if not isinstance(value, int | float):
            raise ValueError(f"{value:.40} is not a number, True, False or None")
    return value


AnchorDimension = Annotated[float, Field(gt=0, le=MAX_ANCHOR_PX)]
Layer = tuple[
    int | list[int],
    Annotated[int, Field(ge=1, le=100)],
    Module,
    Annotated[list[Any], AfterValidator(_normalize_argument)],
]


class ModelSpec(BaseModel):
    model_config = ConfigDict(extra="ignore", frozen=True, allow_inf_nan=False, defer_build=True)

    nc: int = Field(80, ge=1, le=1_000_000)
    depth_multiple: float = Field(gt=0, le=4)
    width_multiple: float = Field(gt=0, le=4)
    anchors: list[list[AnchorDimension]] = []  # for each level, from fine to coarse: width, height, ... in pixels
    scale: Literal["n", "s", "m", "l", "x"] | None = None  # this field and the next four: anchor-free only
    max_channels: int | None = Field(None, ge=8)
    reg_max: int = Field(16, ge=1, le=64)
    end2end: bool = False
    class_width: int | None = Field(None, ge=1, le=4096)  # class branch width, if not the default for `nc`
    backbone: list[Layer] = Field(min_length=1, max_length=200)
    head: list[Layer] = Field(min_length=1, max_length=200)

    @model_validator(mode="after")
    def _validate_detect_layer(self) -> Self:
        sources, _, module, arguments = self.head[-1]
        if module == "Detect" and isinstance(sources, list) and len(arguments) == 1 and not self.anchors:
            return self
        if module != "Detect" or not isinstance(sources, list) or len(sources) != len(self.anchors):
            raise ValueError("the last layer must be Detect, with one row of anchors for each of its inputs")
        if len({len(row) for row in self.anchors}) != 1 or len(self.anchors[0]) % 2 or not self.anchors[0]:
            raise ValueError("every row of anchors must hold equally many pairs of width and height")
        return self

    @model_validator(mode="after")
    def _validate_layers(self) -> Self:
        head_outputs = len(self.anchors[0]) // 2 * (5 + self.nc) if self.anchors else 4 * self.reg_max + self.nc
        scaling = ModelScaling(self.depth_multiple, self.width_multiple, self.max_channels or math.inf)
        check_layers(self.backbone + self.head, scaling, head_outputs)
        return self

    @property
    def anchors_px(self) -> np.ndarray:
        """The anchors (levels, anchors per level, 2), as width and height in pixels."""
        return np.array(self.anchors).reshape(len(self.anchors), -1, 2) if self.anchors else np.empty((0, 0, 2))

    @property
    def task(self) -> Task:
        return AnchorDetection(self.nc, self.anchors_px) if self.anchors else AnchorFreeDetection(self.nc)

    def replace_head(self, class_count: int, anchors_px: np.ndarray) -> "ModelSpec":
        rows = [level.ravel().tolist() for level in anchors_px]
        return self.model_copy(update={"nc": class_count, "anchors": rows})

    def to_dict(self) -> dict[str, Any]:
        """Return the config in upstream YOLOv5's format, or in Ultralytics' format if there are no anchors."""
        config: dict[str, Any] = {"nc": self.nc} | self.model_dump(mode="json", exclude_defaults=True)
        if self.anchors:
            config["anchors"] = [[int(side) if side == int(side) else side for side in row] for row in self.anchors]
        else:
            config["head"][-1][3] = ["nc"]
        if self.scale and self.max_channels:
            config["scales"] = {self.scale: [self.depth_multiple, self.width_multiple, config.pop("max_channels")]}
        return config

    def to_yaml(self) -> str:
        config = self.to_dict()
        for section in ("backbone", "head"):
            config[section] = [_FlowSequence(layer) for layer in config[section]]
        return dump_yaml(config)


class _FlowSequence(list[Any]):
    """A layer, serialized in YAML flow style on one line."""


yaml.SafeDumper.add_representer(
    _FlowSequence, lambda dumper, row: dumper.represent_sequence("tag:yaml.org,2002:seq", row, True)
)


def parse_spec(data: bytes, source_name: str) -> ModelSpec:
    return validate_spec(parse_yaml(data, source_name), source_name)


def validate_spec(config: dict[str, Any], source_name: str) -> ModelSpec:
    check_expanded_size(config, source_name)
    if any(name in str(config.get("backbone")) for name in ("Focus", "BottleneckCSP")):
        raise UserError(f"{source_name} is a YOLOv5 from before v6.0, with other layers. Use one from v6.0 or later.")
    if config.get("activation", "nn.SiLU()") != "nn.SiLU()":
        raise UserError(
            f"{source_name}: activation {config['activation']!s:.100} is not supported. Remove that key, to use SiLU."
        )
    if re.fullmatch(r"[1-9][0-9]{0,8}", str(config.get("anchors"))):  # a count per level, to be fitted
        config = config | {"anchors": _generate_anchors(min(int(config["anchors"]), 20), config.get("head"))}
    if isinstance(scales := config.get("scales"), dict) and scales:
        # Ultralytics takes the scale from the file name.
        name_match = re.search(r"yolov?\d+([nsmlx])[^/]*$", source_name)
        scale = str(
            config.get("scale") or (name_match[1] if name_match else next(iter(scales)) if len(scales) == 1 else "")
        )
        if not isinstance(scales.get(scale), list):
            raise UserError(f"{source_name} does not say which of its scales to build. Add a line such as `scale: n`.")
        sizes = dict(zip(("depth_multiple", "width_multiple", "max_channels"), scales[scale], strict=False))
        config = config | {"scale": scale} | sizes
    return validate_model(ModelSpec, config | {"scale": config.get("scale") or None}, source_name)


def _generate_anchors(per_level: int, head: Any) -> list[list[float]]:
    """Return `per_level` square anchors of geometrically spaced sizes for each input of the last layer.

    Returns an empty list if `head` is malformed, which later validation rejects.
    """
    match head:
        case [*_, [[*sources], *_]] if 0 < len(sources) <= 8:
            sides = np.geomspace(10, 10 * 3 ** len(sources), per_level * len(sources)).round().repeat(2)
            return sides.reshape(len(sources), -1).tolist()
    return []


def load_builtin_spec(name: str) -> ModelSpec:
    """Load a spec that Ultralytics ships. yolov5n, s, m, l and x are its YOLOv5 layers with the anchor-based head."""
    package = importlib.util.find_spec("ultralytics")  # importing the package would import torch
    assert package and package.origin
    file, scale = ULTRALYTICS_MODELS.get(name) or ULTRALYTICS_MODELS[f"{name}u"]
    config = yaml.safe_load((Path(package.origin).parent / f"cfg/models/{file}.yaml").read_bytes())
    if name in ULTRALYTICS_MODELS:
        return validate_spec(config | {"scale": scale}, name)
    depth, width, _ = config["scales"][scale]
    config["head"][-1][3] = ["nc", "anchors"]
    return ModelSpec(**config, depth_multiple=depth, width_multiple=width, anchors=COCO_ANCHORS)
