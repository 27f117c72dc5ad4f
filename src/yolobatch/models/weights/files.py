"""Weights files: yolobatch's self-describing files and exports, and upstream YOLOv5 and Ultralytics checkpoints."""

import base64
import io
import json
import zipfile
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
import numpy as np
import safetensors.numpy

from yolobatch.config.export_formats import OPENVINO_FILES
from yolobatch.data.splitting.signatures import SIGNATURE
from yolobatch.data.store.tiling import Tiling
from yolobatch.errors import UserError
from yolobatch.imaging.tone_mapping import ToneMap
from yolobatch.models.anchors.files import MAX_ANCHORS
from yolobatch.models.spec import ModelSpec, validate_spec
from yolobatch.models.weights.exports import (
    METADATA_KEY,
    ExportedModel,
    GraphLayout,
    Runtime,
    build_openvino_archive,
    detect_runtime,
    unpack_export,
)
from yolobatch.models.weights.pickle_reader import read_pickled_model
from yolobatch.storage import Location

WEIGHTS_FORMAT = 1
MAX_WEIGHTS_BYTES = 2 << 30

_ImageSize = Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
_MaxDetections = Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]


@dataclass
class Weights:
    spec: ModelSpec  # the single source of truth for the anchors
    classes: list[str]
    img_size: int | None
    tensors: dict[str, np.ndarray]
    file: str = ""  # the source file, for messages
    seen: np.ndarray | None = None  # the `compute_image_keys` hashes of all training images, if known
    max_det: int | None = None  # the maximum detections per image, derived from the training data
    tone_map: ToneMap | None = None
    tiling: Tiling | None = None
    image_side: int | None = None  # the 90th percentile of the training images' longer side, before scaling
    exported: ExportedModel | None = None  # replaces `tensors` if the source file is an export
    seen_signatures: np.ndarray | None = None  # of the images in `seen`. Omitted from exports to save space

    def serialize_metadata(self, **extra: Any) -> str:
        """Return the JSON metadata that every yolobatch model file embeds. Omits the tensors and `seen_signatures`."""
        metadata: dict[str, Any] = {
            "spec": self.spec.model_dump(mode="json"),
            "classes": self.classes,
            "img_size": self.img_size,
        }
        if self.seen is not None:
            metadata["seen"] = base64.b64encode(np.unique(self.seen).astype("<u8").tobytes()).decode()
        optional = {
            "max_det": self.max_det,
            "tone_map": self.tone_map,
            "tiling": self.tiling,
            "image_side": self.image_side,
        }
        metadata |= {name: msgspec.to_builtins(value) for name, value in optional.items() if value is not None}
        return json.dumps({"format": WEIGHTS_FORMAT, **metadata, **extra})

    def to_bytes(self, **extra: Any) -> bytes:
        tensors = {name: np.asarray(array, order="C") for name, array in self.tensors.items()}
        if self.seen_signatures is not None:
            extra["seen_signatures"] = base64.b64encode(self.seen_signatures.tobytes()).decode()
        return safetensors.numpy.save(tensors, {METADATA_KEY: self.serialize_metadata(**extra)})


def resolve_weights_file(location: Location) -> Location:
    """Resolve a directory to its OpenVINO XML or its run's best weights. Any other `location` is returned as is."""
    if location.get_kind() != "directory":
        return location
    if (location / "model.param").exists():
        raise _make_unsupported_error(str(location), "an ncnn")
    return xml if (xml := location / OPENVINO_FILES[0]).exists() else location / "weights/best.safetensors"


def read_weights_file(file: Location) -> bytes:
    """Return the bytes for `parse_weights`: the contents of `file`, or an archive for an OpenVINO model."""
    if file.name.endswith(".xml"):
        return build_openvino_archive(file, MAX_WEIGHTS_BYTES)
    return file.read_with_limit(MAX_WEIGHTS_BYTES)


def parse_weights(data: bytes, source_name: str) -> Weights:
    try:
        if data.startswith(b"PK\x03\x04"):
            return _parse_pt_file(data, source_name)
        if runtime := detect_runtime(data):
            return _parse_export(data, runtime, source_name)
        return replace(_parse_metadata(read_weights_metadata(data), source_name), tensors=safetensors.numpy.load(data))
    except UserError:
        raise
    except Exception as error:  # a corrupt file can fail in any part of any decoder
        is_known_format = data.startswith(b"PK") or data[8:9] == b"{" or detect_runtime(data)
        reason = f"{type(error).__name__}: {error!s:.200}" if is_known_format else f"it starts with {data[:24]!r}"
        raise UserError(
            f"{source_name} cannot be read as weights ({reason}). Give --weights a complete .pt file of "
            "YOLOv5 (v6.0 on) or ultralytics, or a .safetensors file or an ONNX or OpenVINO export of yolobatch."
        ) from None


def read_weights_metadata(data: bytes) -> dict[str, Any]:
    """Return the metadata in the header of a yolobatch safetensors file."""
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return json.loads(header["__metadata__"][METADATA_KEY])


def _parse_metadata(metadata: dict[str, Any], source_name: str) -> Weights:
    """Return the `Weights` that `metadata` describes, without tensors."""
    if metadata["format"] > WEIGHTS_FORMAT:
        raise UserError(f"{source_name} was written by a later yolobatch. Upgrade yolobatch.")
    spec, img_size = (
        validate_spec(metadata["spec"], source_name),
        msgspec.convert(metadata["img_size"], _ImageSize | None),
    )
    training_image_hashes = (
        np.frombuffer(base64.b64decode(metadata["seen"], validate=True), "<u8") if "seen" in metadata else None
    )
    max_det = msgspec.convert(metadata.get("max_det"), _MaxDetections | None)
    tone_map = msgspec.convert(metadata.get("tone_map"), ToneMap | None)
    tiling = msgspec.convert(metadata.get("tiling"), Tiling | None)
    classes, image_side = (
        _parse_class_names(metadata["classes"], spec),
        msgspec.convert(metadata.get("image_side"), int | None),
    )
    weights = Weights(
        spec, classes, img_size, {}, source_name, training_image_hashes, max_det, tone_map, tiling, image_side
    )
    if "seen_signatures" in metadata:
        weights.seen_signatures = np.frombuffer(base64.b64decode(metadata["seen_signatures"], validate=True), SIGNATURE)
    return weights


def _parse_export(data: bytes, runtime: Runtime, source_name: str) -> Weights:
    files, metadata = unpack_export(data, runtime)
    if metadata is None:
        raise UserError(
            f"{source_name} does not describe its model: it is cut short, or comes from another tool or an earlier "
            "yolobatch. Make a new one with `yolobatch export --weights FILE`, from the .safetensors or .pt file."
        )
    weights = _parse_metadata(metadata, source_name)
    if weights.img_size is None:
        raise ValueError("it gives no image size")
    return replace(weights, exported=ExportedModel(runtime, files, msgspec.convert(metadata["graph"], GraphLayout)))


def _make_unsupported_error(source_name: str, kind: str) -> UserError:
    return UserError(
        f"{source_name} is {kind} model, which yolobatch only writes. Give weights, or an ONNX or OpenVINO one."
    )


def _parse_pt_file(data: bytes, source_name: str) -> Weights:
    for name in zipfile.ZipFile(io.BytesIO(data)).namelist():
        if name.endswith(("/constants.pkl", "/archive_format")):
            raise _make_unsupported_error(source_name, "a TorchScript" if name.endswith(".pkl") else "a torch.export")
    attributes, tensors = read_pickled_model(data)
    config = attributes["yaml"]
    if isinstance(config.get("scales"), dict) and not config.get("scale"):
        # The YAML's file name had no scale, so Ultralytics built the first one. The .pt file's name is irrelevant.
        config = config | {"scale": next(iter(config["scales"]), None)}
    head = f"model.{len(config['backbone']) + len(config['head']) - 1}"
    if f"{head}.anchors" in tensors:
        # The tensor holds the anchors used in training, in grid cells; the YAML's anchors may be stale.
        anchors, strides = tensors.pop(f"{head}.anchors"), attributes["stride"]
        if anchors.size > 2 * MAX_ANCHORS or strides.shape != anchors.shape[:1] or anchors.ndim != 3:
            raise ValueError(f"its anchors have the shape {anchors.shape}")
        anchors_px = anchors * strides.astype(np.float32).reshape(-1, 1, 1)
        tensors.pop(f"{head}.anchor_grid", None)
        class_count = len(tensors[f"{head}.m.0.bias"]) // anchors_px.shape[1] - 5
        config = config | {"nc": class_count, "anchors": anchors_px.reshape(len(anchors_px), -1).tolist()}
    else:
        config = config | {"anchors": []}
        if f"{head}.cv3.0.2.weight" in tensors:
            class_count, width = tensors[f"{head}.cv3.0.2.weight"].shape[:2]
            if width != max(tensors[f"{head}.cv2.0.0.conv.weight"].shape[1], min(class_count, 100)):
                config["class_width"] = width
    spec = validate_spec(config, source_name)
    classes = _parse_class_names(attributes.get("names") or range(spec.nc), spec)
    if METADATA_KEY in attributes:  # yolobatch's model.pt; Ultralytics' training rebuilds the model and drops the key
        return replace(
            _parse_metadata(json.loads(attributes[METADATA_KEY]), source_name),
            spec=spec,
            classes=classes,
            tensors=tensors,
        )
    return Weights(spec, classes, None, tensors, source_name)


def _parse_class_names(names: Any, spec: ModelSpec) -> list[str]:
    """Return the class names from `names`, a list or a dict keyed by class id."""
    values = msgspec.convert([names[class_id] for class_id in range(spec.nc)], list[str | int | float | bool | None])
    return [str(name).encode(errors="replace").decode() for name in values]
