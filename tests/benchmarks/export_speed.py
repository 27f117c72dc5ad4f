"""`predict` on exports beside the classic detect.py and ultralytics, over 1,000 images at 640 px.

python -m tests.benchmarks.export_speed [FOLDER] [prepare|anchor|free|load ...]

Preparing takes about 5 minutes on two cores, once, and the timings another 5. Times are of whole commands. detect.py
gets our own files, which have its layout, and so an INT8 model that its release cannot make. ultralytics gets its own
OpenVINO export of the same weights, and our INT8 one.
"""

import shutil
import statistics
import sys
from pathlib import Path

import yolobatch
from tests.benchmarks import peers
from tests.benchmarks.inference_speed import measure_seconds, write_images
from tests.benchmarks.training_speed import run_command
from tests.classic import call_in_subprocess, call_with_upstream
from tests.harness import get_shared_path

SIZE, FASTEST = 640, "openvino-int8"
MODELS = {"anchor": "yolov5n", "free": "yolov5nu"}


def prepare(folder):
    """Each model learns BCCD at 256 px, and then briefly at 640."""
    out = folder / "bccd"
    for name, cfg in MODELS.items():
        start = get_shared_path("weights/yolov5n.pt")
        for run, size, epochs in ((name, 256, 10), (f"{name}-{SIZE}", SIZE, 3)):
            if not (out / f"runs/{run}/weights/best.safetensors").exists():
                model = ["--cfg", cfg, "--weights", start, "--img-size", size, "--epochs", epochs, "--notest"]
                run_command("train", "--data", get_shared_path("data/bccd"), "--out", out, "--name", run, *model)
            start = out / "runs" / run
        run_command("export", "--out", out, "--name", start.name, "--formats", "onnx,openvino", "--int8")
        for path in ("openvino", FASTEST):  # the peers tell a format by its name
            shutil.copytree(start / "export" / path, folder / f"{name}-{path}_openvino_model", dirs_exist_ok=True)
    if not (folder / "own_openvino_model").exists():
        call_in_subprocess(
            peers.export_ultralytics_openvino, shutil.copy(start / "export/model.pt", folder / "own.pt"), SIZE
        )
    if not (folder / "source").exists():
        write_images(out / "dataset", folder / "source")


def get_export_directory(folder, name):
    return folder / f"bccd/runs/{name}-{SIZE}/export"


def count_boxes(labels):
    return sum(len(file.read_text().splitlines()) for file in labels.iterdir())


def time_predict_commands(folder, name):
    images, out = folder / "source/images/val", folder / "predicted"
    int8 = folder / f"{name}-{FASTEST}_openvino_model"
    if name == "anchor":
        start, peer = call_with_upstream, peers.detect_upstream_exported
        theirs = {"detect.py, ONNX": get_export_directory(folder, name) / "model.onnx"}
        theirs |= {"detect.py, OpenVINO": folder / "anchor-openvino_openvino_model", "detect.py, our INT8": int8}
    else:
        start, peer = call_in_subprocess, peers.predict_ultralytics
        theirs = {"ultralytics, its OpenVINO": folder / "own_openvino_model", "ultralytics, our INT8": int8}
    for pictures in ("--pictures", "--no-pictures"):
        shutil.rmtree(out, ignore_errors=True)
        options = [
            "--source",
            images,
            "--weights",
            get_export_directory(folder, name) / FASTEST,
            "--save-conf",
            pictures,
        ]
        ours = measure_seconds(run_command, "predict", "--out", out, *options)
        print(f"| yolobatch, {FASTEST} {pictures} | {ours:.1f} s | {count_boxes(next(out.rglob('labels')))} boxes | |")
        for label, export in theirs.items():
            shutil.rmtree(out)
            seconds = measure_seconds(start, peer, images, export, out, SIZE, pictures == "--pictures")
            print(
                f"| {label} | {seconds:.1f} s | {count_boxes(out / 'exp/labels')} boxes | {seconds / ours:.1f}x |",
                flush=True,
            )


def time_single_image(folder):
    """From a JPEG file to its boxes, as the median of 100 calls."""
    files = sorted((folder / "source/images/val").iterdir())[:100]
    for name in MODELS:
        times = {}
        for path in ("model.onnx", "model.int8.onnx", "openvino", FASTEST):
            model = yolobatch.load(get_export_directory(folder, name) / path)
            times[path] = 1000 * statistics.median(measure_seconds(model, file) for file in files)
            print(f"| {MODELS[name]}, {path} | {times[path]:.1f} ms | {times['model.onnx'] / times[path]:.2f}x |")


def main():
    folder = Path(sys.argv[1] if sys.argv[1:] else "out/export-speed").resolve()
    for part in sys.argv[2:] or ["prepare", *MODELS, "load"]:
        if part in MODELS:
            time_predict_commands(folder, part)
        else:
            {"prepare": prepare, "load": time_single_image}[part](folder)


if __name__ == "__main__":
    main()
