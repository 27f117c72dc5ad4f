"""Validation of a model's layer compatibility and size limits, without building the layers."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

MAX_PARAMETERS = 500_000_000  # yolov5x6 has 141 million
MAX_OUTPUTS_PER_PIXEL = 10_000  # activations, summed over all layers; yolov5x has under 200
MAX_STRIDE = 128

# The arguments of each module, in order.
_SIGNATURES = {
    "Conv": "channels kernel stride padding groups dilation activation",
    "DWConv": "channels kernel stride dilation activation",
    "GhostConv": "channels kernel stride groups activation",
    "Bottleneck": "channels shortcut groups kernel expansion",
    "C2": "channels shortcut groups expansion",
    "C2f": "channels shortcut groups expansion",
    "C3": "channels shortcut groups expansion",
    "C3Ghost": "channels shortcut groups expansion",
    "C3k2": "channels c3k expansion attention groups shortcut",
    "C2PSA": "channels expansion",
    "SPP": "channels kernel",
    "SPPF": "channels kernel pools shortcut",
    "nn.Upsample": "size scale_factor mode",
    "Concat": "dimension",
}

_PositiveSize = Annotated[int, Field(ge=1, le=64)]
_Padding = Annotated[int, Field(ge=0, le=64)]


class _LayerArguments(BaseModel):
    """The arguments that determine a layer's size. The remaining arguments are boolean flags."""

    model_config = ConfigDict(strict=True, defer_build=True)

    channels: int = Field(0, ge=1, le=1 << 16)
    kernel: _PositiveSize | Annotated[list[_PositiveSize], Field(min_length=1, max_length=8)] = 1
    stride: _PositiveSize = 1
    padding: _Padding | list[_Padding] | None = None
    dilation: _PositiveSize = 1
    groups: int = Field(1, ge=1, le=1 << 16)
    expansion: float = Field(0.5, gt=0, le=8)
    pools: _PositiveSize = 3
    size: None = None  # a fixed output size would support only one image size
    scale_factor: float = Field(1, gt=0, le=64)
    mode: Literal["nearest", "bilinear"] = "nearest"
    dimension: Literal[1] = 1


class FeatureMap(NamedTuple):
    channels: int
    stride: float  # input pixels per feature map cell


class ModelScaling(NamedTuple):
    depth: float
    width: float
    max_channels: float


def check_layers(layers: Sequence[tuple[Any, int, str, list[Any]]], scaling: ModelScaling, head_outputs: int) -> None:
    """Raise ValueError if `layers` cannot be built. The last one is Detect, with `head_outputs` channels per level."""
    features: list[FeatureMap] = []
    parameters = outputs_per_pixel = 0.0
    for index, (sources, repeats, module, raw_arguments) in enumerate(layers):
        try:
            inputs = _resolve_inputs(sources, module, features)
            if index < len(layers) - 1:
                repeats = max(round(repeats * scaling.depth), 1) if repeats > 1 else 1
                feature, layer_parameters = _estimate_layer(
                    module, inputs, repeats, _parse_arguments(module, raw_arguments), scaling
                )
                features.append(feature)
                outputs_per_pixel += repeats * feature.channels / feature.stride**2
            elif repeats > 1:
                raise ValueError("it cannot be repeated")
            elif all(1 <= level.stride <= MAX_STRIDE for level in inputs):
                layer_parameters = sum(level.channels * (level.channels + head_outputs) for level in inputs)
                outputs_per_pixel += sum(head_outputs / level.stride**2 for level in inputs)
            else:
                raise ValueError(f"its inputs must have strides from 1 to {MAX_STRIDE}")
            parameters += layer_parameters
            if parameters > MAX_PARAMETERS:
                raise ValueError(f"it takes the model over the limit of about {MAX_PARAMETERS:,} parameters")
            if outputs_per_pixel > MAX_OUTPUTS_PER_PIXEL:
                raise ValueError(f"it takes the model over the limit of {MAX_OUTPUTS_PER_PIXEL:,} outputs per pixel")
        except ValueError as error:
            raise ValueError(f"layer {index} ({module}): {error}") from None


def _resolve_inputs(sources: int | list[int], module: str, features: list[FeatureMap]) -> list[FeatureMap]:
    if isinstance(sources, list) != (module in ("Concat", "Detect")) or sources == []:
        raise ValueError("Concat and Detect take a list of earlier layers, and the others take one")
    if not features and sources == -1:
        return [FeatureMap(3, 1)]
    source_indices = sources if isinstance(sources, list) else [sources]
    if not all(-len(features) <= source < len(features) for source in source_indices):
        raise ValueError(f"it takes its input from {sources!s:.100}, but only {len(features)} layers come before it")
    return [features[source] for source in source_indices]


def _parse_arguments(module: str, raw_arguments: list[Any]) -> _LayerArguments:
    if module not in _SIGNATURES:
        raise ValueError("only the last layer can be this module")
    names = _SIGNATURES[module].split()
    if len(raw_arguments) > len(names) or (not raw_arguments and module != "Concat"):
        raise ValueError(f"its arguments are {', '.join(names)}")
    try:
        return _LayerArguments.model_validate(
            {name: None if v == "None" else v for name, v in zip(names, raw_arguments, strict=False)}
        )
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        raise ValueError(f"{error['loc'][0]} cannot be {error['input']!s:.100}: {error['msg'].lower()}") from None


def _estimate_layer(
    module: str, inputs: list[FeatureMap], repeats: int, arguments: _LayerArguments, scaling: ModelScaling
) -> tuple[FeatureMap, float]:
    """Return the layer's output feature map and its approximate parameter count."""
    input_channels, stride = inputs[0]
    if module == "Concat":
        if not all(math.isclose(other.stride, stride) for other in inputs):
            raise ValueError(f"its inputs have different strides, {', '.join(f'{f.stride:g}' for f in inputs)}")
        return FeatureMap(sum(feature.channels for feature in inputs), stride), 0

    channels = math.ceil(min(arguments.channels, scaling.max_channels) * scaling.width / 8) * 8
    kernel = max(arguments.kernel) if isinstance(arguments.kernel, list) else arguments.kernel
    hidden_channels = channels * arguments.expansion
    if module == "C2PSA" and channels != input_channels:
        raise ValueError(f"it must keep the {input_channels} channels of its input")
    if module == "nn.Upsample":
        channels, parameters = input_channels, 0.0
    elif module.endswith("Conv"):
        groups = math.gcd(input_channels, channels) if module == "DWConv" else arguments.groups
        parameters = repeats * input_channels * channels * kernel**2 / groups
    elif module.startswith("SPP"):
        parameters = repeats * input_channels * (input_channels + (arguments.pools + 1) * channels) / 2
    else:  # bottlenecks between an input and an output convolution
        parameters = (
            2 * hidden_channels * (input_channels + channels) + repeats * max(14, 2 * kernel**2) * hidden_channels**2
        )
    for _ in range(repeats):
        stride *= arguments.stride / arguments.scale_factor
        if not 1 / MAX_STRIDE <= stride <= MAX_STRIDE**2:
            raise ValueError(f"its output would have a stride of {stride:g}")
    return FeatureMap(channels, stride), parameters
