"""The other tools, each called in a process of its own. The trainers return the seconds that each epoch took."""

import os
import re
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace


def _install_fonts(folder):
    """Both would download a font that they need only for plots."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("Arial.ttf", "Arial.Unicode.ttf"):
        (folder / name).touch()


def train_upstream_yolov5(data, weights, out, img_size, batch_size, epochs, device="cpu"):
    import numpy as np

    np.trapz = np.trapezoid
    _install_fonts(Path(os.environ["YOLOV5_CONFIG_DIR"]))
    _disable_hub_downloads()
    from yolov5 import train
    from yolov5.utils.callbacks import Callbacks

    options, callbacks, stamps = train.parse_opt(True), Callbacks(), []
    vars(options).update(
        data=str(_write_rooted_data_yaml(data)), weights=str(weights), project=str(out), device=device, cache="ram"
    )
    vars(options).update(imgsz=img_size, batch_size=batch_size, epochs=epochs, noplots=True)
    for event in ("on_train_start", "on_model_save"):
        callbacks.register_action(event, callback=lambda *_: stamps.append(time.perf_counter()))
    train.main(options, callbacks)
    return [end - start for start, end in pairwise(stamps)]


def train_ultralytics(model, data, out, options, threads=None):
    import torch

    _install_fonts(Path(os.environ["YOLO_CONFIG_DIR"], "Ultralytics"))
    from ultralytics import YOLO
    from ultralytics.engine import trainer as engine

    engine.check_amp = lambda *_, **__: True  # that check downloads a model
    trainer, stamps = YOLO(model), []
    if threads:  # on a CPU it would keep one core free
        trainer.add_callback("on_train_start", lambda _: torch.set_num_threads(threads))
    for event in ("on_train_start", "on_model_save"):
        trainer.add_callback(event, lambda _: stamps.append(time.perf_counter()))
    trainer.train(data=str(data), project=str(out), plots=False, pretrained=model.endswith(".pt"), **options)
    return [end - start for start, end in pairwise(stamps)]


def validate_upstream(data, weights, out, img_size):
    import numpy as np

    np.trapz = np.trapezoid
    _install_fonts(Path(os.environ["YOLOV5_CONFIG_DIR"]))
    _disable_hub_downloads()
    from yolov5 import val

    options = {"imgsz": img_size, "device": "cpu", "half": False, "plots": False, "project": out, "save_txt": True}
    val.run(str(_write_rooted_data_yaml(data)), str(weights), save_conf=True, batch_size=8, **options)


def detect_upstream(source, weights, out, img_size, pictures):
    _disable_hub_downloads()
    from yolov5 import detect

    options = {"imgsz": [img_size] * 2, "device": "cpu", "project": out, "nosave": not pictures}
    detect.run(str(weights), str(source), save_txt=True, save_conf=True, **options)


def detect_upstream_exported(source, export, out, img_size, pictures):
    """`export` is an ONNX file, or a folder whose name ends in _openvino_model."""
    from yolobatch.inference.backends.runtimes import import_runtime

    if export.is_file():
        import_runtime("onnxruntime")  # with its telemetry off
    else:
        sys.modules["openvino.runtime"] = import_runtime("openvino")  # the name that it was written for
    detect_upstream(source, export, out, img_size, pictures)


def export_ultralytics_openvino(weights, img_size):
    from yolobatch.inference.backends.runtimes import import_runtime

    import_runtime("openvino")  # with its telemetry off
    from ultralytics import YOLO

    return Path(YOLO(weights).export(format="openvino", imgsz=img_size, device="cpu"))


def predict_ultralytics(source, export, out, img_size, pictures):
    from yolobatch.inference.backends.runtimes import import_runtime

    import_runtime("openvino")
    _install_fonts(Path(os.environ["YOLO_CONFIG_DIR"], "Ultralytics"))
    from ultralytics import YOLO

    options = {"imgsz": img_size, "iou": 0.45, "device": "cpu", "project": out, "name": "exp", "verbose": False}
    for _ in YOLO(export).predict(source, stream=True, save=pictures, save_txt=True, save_conf=True, **options):
        pass


def call_upstream_model(weights, folder, img_size):
    _disable_hub_downloads()
    import yolov5

    model, files = yolov5.load(str(weights), device="cpu"), sorted(map(str, folder.iterdir()))
    for first in range(0, len(files), 8):
        model(files[first : first + 8], size=img_size)


def export_upstream(weights, img_size):
    import torch

    _disable_hub_downloads()
    from yolov5 import export

    torch.onnx.export = partial(torch.onnx.export, dynamo=False)  # the exporter that it was written for
    assert export.run(weights=weights, imgsz=[img_size] * 2, include=["onnx"])


def fit_upstream_anchors(file, img_size):
    """For a data.yaml, or for an array of sizes."""
    import numpy as np
    from yolov5.utils.autoanchor import kmean_anchors
    from yolov5.utils.dataloaders import LoadImagesAndLabels

    if file.suffix == ".npy":
        labels = np.pad(np.load(file) / img_size, ((0, 0), (3, 0)))
        dataset = SimpleNamespace(shapes=np.array([[img_size, img_size]]), labels=[labels])
    else:
        dataset = LoadImagesAndLabels(str(file.parent / "images/train"), augment=True, rect=True)
    kmean_anchors(dataset, img_size=img_size, verbose=False)


def measure_peak_memory(function, *arguments):
    """Call it, and give this process's peak memory in MB."""
    function(*arguments)
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def _disable_hub_downloads():
    from yolov5.models import common
    from yolov5.utils import downloads

    common.attempt_download_from_hub = downloads.attempt_download_from_hub = lambda *_, **__: None


def _write_rooted_data_yaml(data):
    """Without `path`, the classic code would look for the images beside itself."""
    Path("data.yaml").write_text(f"path: {data.parent}\n{data.read_text()}")
    return Path("data.yaml").resolve()
