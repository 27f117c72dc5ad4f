"""Reading exported model files. Imports none of their runtimes, so it works on a login node."""

import io
import json
import re
import tarfile
from typing import Annotated, Any, Literal, NamedTuple
from xml.etree import ElementTree

from msgspec import Meta, Struct

from yolobatch.config.export_formats import OPENVINO_FILES
from yolobatch.storage import Location

METADATA_KEY = "yolobatch"  # the key of the model's JSON metadata in every format
INPUT_NAME, OUTPUT_NAME = "images", "output0"

Runtime = Literal["onnx", "openvino"]
RUNTIME_PACKAGES = {"onnx": "onnxruntime", "openvino": "openvino"}
# In protobuf, the key of an entry of ONNX's `metadata_props` and the tag of its value.
_ONNX_METADATA = b"\x0a%c%b\x12" % (len(METADATA_KEY), METADATA_KEY.encode())
_OPENVINO_METADATA = re.compile(rb'<%b value="[^"]*" />' % METADATA_KEY.encode())


class GraphLayout(Struct, frozen=True):
    """The tensors at which an exported graph's decoding begins.

    The subgraph up to them accepts input shapes other than the declared one.
    """

    logits: list[list[str]]  # for each level, the tensors that hold the head's channels, in order
    strides: Annotated[list[Annotated[int, Meta(ge=1, le=4096)]], Meta(min_length=1)]
    any_shape: bool = True  # false if attention layers were traced at one size

    @property
    def outputs(self) -> list[str]:
        return [name for level in self.logits for name in level]


class ExportedModel(NamedTuple):
    runtime: Runtime
    files: tuple[bytes, ...]  # the ONNX file, or OpenVINO's XML and its weights
    layout: GraphLayout


def detect_runtime(data: bytes) -> Runtime | None:
    """Return the runtime of an export, or None. `data` is the result of `files.read_weights_file`."""
    if data.startswith(f"{OPENVINO_FILES[0]}\0".encode()):
        return "openvino"
    return "onnx" if data[:1] == b"\x08" and data[2:3] in (b"\x12", b"\x3a") and data[8:9] != b"{" else None


def build_openvino_archive(xml: Location, limit_bytes: int) -> bytes:
    """Return a tar archive of the model's XML and .bin files, so that it can be staged under one content digest."""
    buffer, files = io.BytesIO(), (xml, xml.parent / f"{xml.name.removesuffix('.xml')}.bin")
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, file in zip(OPENVINO_FILES, files, strict=True):
            member, data = tarfile.TarInfo(name), file.read_with_limit(limit_bytes)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def unpack_export(data: bytes, runtime: Runtime) -> tuple[tuple[bytes, ...], dict[str, Any] | None]:
    """Return the runtime's files and their metadata, or None if they have no metadata."""
    if runtime == "onnx":
        if (start := data.rfind(_ONNX_METADATA)) < 0:
            return (data,), None
        text = data[data.index(b'{"format"', start) :].decode(errors="replace")
        return (data,), json.JSONDecoder().raw_decode(text)[0]
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        files = tuple(file.read() for name in OPENVINO_FILES if (file := archive.extractfile(name)))
    match = _OPENVINO_METADATA.search(files[0])  # parsing the preceding layers would take 0.1 seconds
    return files, json.loads(ElementTree.fromstring(match[0]).attrib["value"]) if match else None
