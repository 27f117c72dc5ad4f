"""The export formats, declared once for the options, the pipeline and the exporter."""

from typing import Any, NamedTuple


class ExportFormat(NamedTuple):
    title: str
    path: str  # a file or directory, relative to the run's export directory
    converter: str  # MODULE:FUNCTION in yolobatch.exporting, imported lazily because it needs torch
    members: tuple[str, ...] = ()  # the required files, if `path` is a directory
    packages: tuple[str, ...] = ()  # required packages, from the extra with the format's name

    @property
    def files(self) -> list[str]:
        return [f"{self.path}/{name}" for name in self.members] or [self.path]


OPENVINO_FILES = ("model.xml", "model.bin")

EXPORT_FORMATS = {
    "onnx": ExportFormat("ONNX", "model.onnx", "onnx_file:to_onnx"),
    "openvino": ExportFormat("OpenVINO", "openvino", "openvino_files:to_openvino", OPENVINO_FILES, ("openvino",)),
    "ncnn": ExportFormat(
        "ncnn", "ncnn", "ncnn_files:to_ncnn", ("model.param", "model.bin", "model.h"), ("ncnn", "pnnx")
    ),
    "torchscript": ExportFormat("TorchScript", "model.torchscript", "torchscript_file:to_torchscript"),
    "pt2": ExportFormat("torch.export", "model.pt2", "pt2_file:to_pt2"),
}
# The additional formats of --int8.
INT8_FORMATS = {
    "onnx": ExportFormat("ONNX INT8", "model.int8.onnx", "onnx_file:to_int8_onnx"),
    "openvino": ExportFormat("OpenVINO INT8", "openvino-int8", "openvino_files:to_int8_openvino", OPENVINO_FILES),
}
NMS_FORMAT = ExportFormat("ONNX with NMS", "model.nms.onnx", "nms_model:to_nms_onnx")
# Not selectable: every anchor-free model is also exported in this format.
ULTRALYTICS_FORMAT = ExportFormat("ultralytics", "model.pt", "torch_files:to_ultralytics")


def validate_formats(names: list[str]) -> list[str]:
    if set(names) - EXPORT_FORMATS.keys():
        raise ValueError(f"the formats are {', '.join(EXPORT_FORMATS)}")
    return names


def select_export_formats(options: Any) -> list[ExportFormat]:
    """Return the formats that the export step's `options` request, including the NMS and INT8 variants."""
    names = list(dict.fromkeys(options.formats))
    formats = [EXPORT_FORMATS[name] for name in names]
    if options.nms:
        formats.append(NMS_FORMAT)
    if options.int8:
        formats += [INT8_FORMATS[name] for name in names if name in INT8_FORMATS]
    return formats


def list_export_paths(options: Any) -> list[str]:
    """Return the paths of the files that `options` request, relative to the run directory."""
    return [f"export/{file}" for export_format in select_export_formats(options) for file in export_format.files]
