"""export/export.json: the size, mAP and latency of each exported file."""

import msgspec
from msgspec import Struct

from yolobatch.storage import Location
from yolobatch.workspace.layout import check_format_version, read_json

SUMMARY_FORMAT = 1
SUMMARY_PATH = "export/export.json"  # relative to the run directory


class ExportedFile(Struct, kw_only=True):
    path: str  # of a file or directory, relative to export/
    title: str
    bytes: int
    img_size: int
    map50: float | None  # None without labelled images
    map50_95: float | None
    loss: float | None  # mAP50-95 drop from the trained model, at the same size and on the same images
    milliseconds: float
    float_layers: list[str] | None = None  # for an INT8 model: the layers that were not quantized
    warning: str | None = None


class ReferenceMetrics(Struct):
    map50: float | None
    map50_95: float | None
    milliseconds: float


class ExportSummary(Struct, kw_only=True):
    files: list[ExportedFile]
    torch: ReferenceMetrics  # on the CPU, in float32
    dataset: str | None
    images: int  # number of evaluated images
    val_images: int  # number of validation images that the weights were not trained on
    is_sample: bool
    cores: int
    format: int = SUMMARY_FORMAT


def read_export_summary(run: Location) -> ExportSummary | None:
    """Return the export summary of `run`, or None if the file is missing or was not written by yolobatch."""
    try:
        summary = msgspec.convert(read_json(file := run / SUMMARY_PATH), ExportSummary)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    check_format_version(file, summary.format, SUMMARY_FORMAT)
    return summary
