"""ncnn export: the three raw outputs that ncnn's YOLOv5 example decodes, and a C header with decoding constants."""

import copy
import subprocess
import tempfile
from pathlib import Path

import ncnn
import numpy as np
import pnnx
import torch
from torch import Tensor, nn

from yolobatch.config.yaml_file import dump_yaml
from yolobatch.errors import UserError
from yolobatch.exporting.modules import build_export_module
from yolobatch.exporting.source import ExportArtifact, ExportInput
from yolobatch.exporting.torchscript_file import serialize_trace
from yolobatch.models.detector import Detector
from yolobatch.tasks.task import ExportLayout


class _RawOutputModel(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector.to_fused()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.detector(images))


def to_ncnn(export_input: ExportInput) -> ExportArtifact:
    """Convert the model with pnnx.

    As in Ultralytics' export, an anchor-free model has one decoded output and a fixed input size.
    """
    detector = copy.deepcopy(export_input.detector)
    head, image_size = detector.head, export_input.options.img_size
    outputs_logits = export_input.task.export_layout is ExportLayout.YOLOV5
    network = _RawOutputModel(detector).eval() if outputs_logits else build_export_module(detector, "ncnn", image_size)
    shapes = [f"inputshape=[1,3,{image_size},{image_size}]"]
    if outputs_logits:  # a second shape makes pnnx treat the input size as dynamic
        shapes.append(f"inputshape2=[1,3,{2 * detector.stride},{4 * detector.stride}]")
    runtime = ncnn.Net()
    runtime.opt.use_vulkan_compute, runtime.opt.num_threads = False, export_input.cores
    for kind in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(runtime.opt, f"use_{kind}", False)
    with tempfile.TemporaryDirectory() as temporary_directory:
        Path(temporary_directory, "model.pt").write_bytes(serialize_trace(network, image_size))
        command = [pnnx.EXEC_PATH, "model.pt", *shapes, "fp16=0"]
        process = subprocess.run(
            command, cwd=temporary_directory, capture_output=True, text=True, errors="replace", check=False
        )
        param, weights = (Path(temporary_directory, f"model.ncnn.{kind}") for kind in ("param", "bin"))
        if process.returncode or runtime.load_param(str(param)) or runtime.load_model(str(weights)):
            raise UserError(
                f"pnnx could not convert the model to ncnn. The weights are intact.\n{process.stderr[-500:]}"
            )
        files = {
            "model.param": param.read_bytes(),
            "model.bin": weights.read_bytes(),
            "model.h": _generate_c_header(detector, image_size, outputs_logits),
        }
    files["metadata.yaml"] = dump_yaml(export_input.build_metadata()).encode()

    def run_inference(image: np.ndarray) -> np.ndarray:
        with runtime.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image[0]).clone())
            outputs = [np.array(extractor.extract(name)[1]) for name in sorted(runtime.output_names())]
        if outputs_logits:
            return head.decode([torch.from_numpy(level)[None] for level in outputs])[0].numpy()
        return export_input.task.convert_export_output(outputs[0])

    return ExportArtifact(files, run_inference, needs_square_input=not outputs_logits)


def _generate_c_header(detector: Detector, img_size: int, outputs_logits: bool) -> bytes:
    def format_literal(name: str) -> str:
        """Return `name` as a C string literal. Octal escapes make it independent of the compiler's source encoding."""
        characters = (
            chr(b) if b < 128 and (chr(b).isalnum() or chr(b) in " _-.") else f"\\{b:03o}" for b in name.encode()
        )
        return f'"{"".join(characters)}"'

    strides, anchors = detector.head.strides, detector.spec.anchors
    lines = [
        "// The constants of the model beside this file. COCO's, which the ncnn examples hold, give wrong boxes.",
        "#pragma once",
        f"static const int kImageSize = {img_size};",
        f"static const int kClassCount = {len(detector.classes)};",
        "static const char* const kClassNames[] = {  // UTF-8",
        *(f"    {format_literal(name)}," for name in detector.classes),
        "};",
    ]
    if outputs_logits:  # the caller decodes them
        lines += [
            f"static const int kStrides[] = {{{', '.join(map(str, strides))}}};  // of out0, out1, ...",
            f"static const float kAnchors[{len(anchors)}][{len(anchors[0])}] = {{  // width, height, ... in pixels",
            *(f"    {{{', '.join(f'{float(side)}f' for side in row)}}}," for row in anchors),
            "};",
        ]
    return "\n".join([*lines, ""]).encode()
