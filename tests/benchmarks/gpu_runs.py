"""Whole commands on real data beside their peers: a default training run, and prediction."""

import csv
import itertools
import shutil
import statistics
import time

import cv2

from tests.benchmarks.gpu_checks import run_command
from tests.benchmarks.peers import train_upstream_yolov5
from tests.classic import call_in_subprocess
from tests.harness import read_json
from yolobatch.models.weights.files import parse_weights

VIDEO_FRAMES, ARRAY_CALLS = 600, 200


def measure_seconds(function, *arguments, **keywords):
    started = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - started


class RealRuns:
    """Each method is one part of the benchmark, and returns its result as text."""

    def __init__(self, options, scratch):
        self._options, self._scratch, self._out = options, scratch, scratch / "real"
        self._sources = [*(part for source in options.data for part in ("--data", source)), "--resplit"]
        self._common = ["--device", options.device, "--img-size", options.img_size]
        run_command("prepare", *self._sources, "--out", self._out)

    def _evaluate(self, name, weights):
        run_command("evaluate", "--out", self._out, "--name", name, "--weights", weights, *self._common)
        return f"mAP50-95 {read_json(self._out / f'runs/{name}/metrics.json')['map50_95']:.3f}"

    def train_ours(self, seed):
        """From the source to the best weights, in a new OUT."""
        out = self._scratch / f"seed-{seed}"
        training = ["--weights", self._options.weights, "--epochs", self._options.run_epochs, "--seed", seed]
        seconds = measure_seconds(run_command, "train", *self._sources, "--out", out, *training, *self._common)
        rows = list(csv.DictReader((out / "runs/exp/results.csv").read_text().splitlines()))
        epochs = [float(row["seconds"]) for row in rows]
        image_count = read_json(out / "dataset/audit.json")["images"]["train"]
        steps = sum(image_count / float(row["images_per_second"]) for row in rows)
        parts = (
            f"steps {steps:.1f}, validation and saving {sum(epochs) - steps:.1f}, start-up {seconds - sum(epochs):.1f}"
        )
        score = self._evaluate(f"seed-{seed}", out / "runs/exp/weights/best.safetensors")
        return f"{seconds:.1f} s ({parts}; median epoch {statistics.median(epochs):.2f}), {score}"

    def train_upstream(self):
        options, out = self._options, self._scratch / "upstream"
        arguments = self._out / "dataset/data.yaml", options.weights, out, options.img_size, 16, options.run_epochs
        seconds = measure_seconds(
            call_in_subprocess, train_upstream_yolov5, *arguments, "0" if options.device == "cuda" else "cpu"
        )
        return f"{seconds:.1f} s, {self._evaluate('upstream', out / 'exp/weights/best.pt')}"

    def predict(self):
        """Both sides run the same yolov5nu weights, which are trained here, and write label files."""
        options, scratch = self._options, self._scratch
        training = ["--cfg", "yolov5nu", "--weights", options.weights, "--epochs", max(1, options.run_epochs // 5)]
        run_command("train", "--out", self._out, "--name", "free", *training, *self._common)
        weights = self._out / "runs/free/weights/best.safetensors"
        checkpoint = call_in_subprocess(_save_as_ultralytics, weights, scratch / "free.pt")
        originals = sorted(self._out.glob("dataset/images/*/*"))
        (files := scratch / "files").mkdir()
        for index, file in zip(range(options.images), itertools.cycle(originals)):
            shutil.copy(file, files / f"{index:06d}{file.suffix}")
        writer = cv2.VideoWriter(video := str(scratch / "video.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, (1280, 720))
        for file in itertools.islice(itertools.cycle(originals), min(options.images, VIDEO_FRAMES)):
            writer.write(cv2.resize(cv2.imread(str(file)), (1280, 720)))
        writer.release()

        results, settings = [], (options.device, options.img_size)
        for name, source in {f"{options.images} files": files, "a video": video}.items():
            ours = ["predict", "--out", self._out, "--name", "free", "--source", source, "--no-pictures"]
            actual = measure_seconds(run_command, *ours, *self._common)
            peer = measure_seconds(
                call_in_subprocess, _predict_with_ultralytics, checkpoint, source, scratch, *settings
            )
            results.append(f"{name} {actual:.1f} s against {peer:.1f} ({peer / actual:.1f}x)")
        actual, peer = call_in_subprocess(_time_array_calls, weights, checkpoint, originals[0], *settings)
        return "; ".join([*results, f"one array {actual:.2f} ms against {peer:.2f} ({peer / actual:.1f}x)"])


def _save_as_ultralytics(source, target):
    import torch
    from ultralytics.nn.tasks import DetectionModel

    weights = parse_weights(source.read_bytes(), "")
    model = DetectionModel("yolov5n.yaml", nc=len(weights.classes), verbose=False)
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.tensors.items()})
    torch.save({"model": model, "train_args": {}}, target)
    return str(target)


def _predict_with_ultralytics(checkpoint, source, out, device, img_size):
    from ultralytics import YOLO

    options = {"imgsz": img_size, "iou": 0.45, "device": device, "project": out, "verbose": False}
    for _ in YOLO(checkpoint).predict(str(source), stream=True, save_txt=True, save_conf=True, **options):
        pass


def _time_array_calls(weights, checkpoint, file, device, img_size):
    """Return the median milliseconds of a call on one decoded image, for `load` and for ultralytics."""
    from ultralytics import YOLO

    import yolobatch

    image, ours, peer = cv2.imread(str(file)), yolobatch.load(weights, device=device), YOLO(checkpoint)
    calls = (lambda: ours(image)), (lambda: peer(image, imgsz=img_size, device=device, verbose=False)[0].boxes.cpu())
    return [1000 * statistics.median(measure_seconds(call) for _ in range(ARRAY_CALLS)) for call in calls]
