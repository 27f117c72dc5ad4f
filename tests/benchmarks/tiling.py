"""Large images: windows against whole images, beside SAHI, at every object size, and at 400 megapixels.

python -m tests.benchmarks.tiling [FOLDER] [PART...]     The parts are `gain`, `sahi`, `sizes` and `huge`.

Models that FOLDER holds are not trained again. `sahi` needs
`pip install --no-deps --target .venv/classic sahi shapely fire termcolor click`.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image

import yolobatch
from tests.classic import call_in_subprocess
from tests.harness import COMMAND, compute_pycocotools_map, get_shared_path, read_json
from tests.tiling.scenes import generate_scene, write_scenes

EPOCHS, CONF = 15, 0.01


def time_command(*arguments):
    """A whole command's seconds, and its peak memory in MB."""
    started = time.perf_counter()
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss // 1024


def train_model(out, source, *options):
    """The run's folder, and the seconds of preparing, training and scoring."""
    if not (kept := out / "seconds.json").exists():
        start = ["--weights", get_shared_path("weights/yolov5n.pt"), "--epochs", EPOCHS, "--val-fraction", 0.2]
        seconds = time_command("train", "--data", source, "--out", out, *start, *options)[0]
        kept.write_text(json.dumps(seconds + time_command("evaluate", "--out", out)[0]))
    return out / "runs/exp", read_json(kept)


def gain(folder):
    for name in ("oil-tanks", "seeds"):
        for tile, options in {"off": ["--tile", "off"], "default": []}.items():
            run, seconds = train_model(folder / f"{name}-{tile}", get_shared_path(f"data/{name}"), *options)
            metrics = read_json(run / "metrics.json")
            print(f"| {name} | {tile} | {seconds:.0f} s | {metrics['map50']:.3f} | {metrics['map50_95']:.3f} |")


def predict_with_sahi(weights, files, side):
    import torch
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    model = AutoDetectionModel.from_pretrained(
        "ultralytics", model_path=str(weights), confidence_threshold=CONF, device="cpu", image_size=side
    )

    def detect(file):
        options = {"slice_height": side, "slice_width": side, "batch_size": 8, "verbose": 0}
        found = get_sliced_prediction(str(file), model, **options).object_prediction_list
        return [(one.bbox.to_xywh(), one.score.value) for one in found]

    detect(files[0])
    torch.set_num_threads(len(os.sched_getaffinity(0)))  # ultralytics would keep one core free
    started = time.perf_counter()
    return list(map(detect, files)), time.perf_counter() - started


def predict_with_yolobatch(weights, files, precision):
    model = yolobatch.load(weights, device="cpu", precision=precision)
    model(files[0])
    started = time.perf_counter()
    tables = [found.to_table(0) for found in model(files, conf=CONF)]
    by_image = [list(zip(table.xywh.tolist(), table.score.tolist(), strict=True)) for table in tables]
    return by_image, time.perf_counter() - started


def sahi(folder):
    """An anchor-free model, which both can run. Loaded models are timed, from the files to the boxes."""
    out = folder / "oil-tanks-free"
    run, _ = train_model(out, get_shared_path("data/oil-tanks"), "--cfg", "yolov5nu")
    time_command("export", "--out", out)
    truth, cap = read_json(run / "ground_truth.json"), read_json(run / "metrics.json")["max_det"]
    files = [out / "dataset/images/val" / Path(image["file_name"]).name for image in truth["images"]]
    tools = {f"SAHI, {side} px": (predict_with_sahi, run / "export/model.pt", files, side) for side in (320, 640)}
    tools |= {f"ours, {precision}": (predict_with_yolobatch, run, files, precision) for precision in ("auto", "fp32")}
    for name, call in tools.items():
        found, seconds = call_in_subprocess(*call)
        rows = [
            {"image_id": image["id"], "category_id": truth["categories"][0]["id"], "bbox": list(box), "score": score}
            for image, part in zip(truth["images"], found, strict=True)
            for box, score in part
        ]
        map50, map50_95 = compute_pycocotools_map(run, rows, cap)
        print(f"| {name} | {len(files) / seconds:.2f} images/s | {map50:.3f} | {map50_95:.3f} |", flush=True)


def _sample_box_sizes(rng):
    return np.concatenate([np.geomspace(8, 1500, 1000)[rng.integers(1000, size=30)], rng.uniform(8, 30, 40)]).astype(
        int
    )


def sizes(folder):
    source = write_scenes(folder / "sizes-source", 48, (3200, 2400), _sample_box_sizes)
    run, _ = train_model(folder / "sizes", source, "--epochs", 25)
    model, conf = yolobatch.load(run), read_json(run / "metrics.json")["confidence"]
    rng, sides, hits = np.random.default_rng(1), [], []
    for _ in range(12):
        pixels, boxes = generate_scene(rng, (4200, 3300), _sample_box_sizes(rng))
        found = model(pixels, conf=conf).boxes[None]
        inner = (np.minimum(boxes[:, None, 2:], found[..., 2:]) - np.maximum(boxes[:, None, :2], found[..., :2])).clip(
            0
        )
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)[:, None] + (found[..., 2:] - found[..., :2]).prod(2)
        hits += list((inner.prod(2) / (areas - inner.prod(2))).max(1) > 0.5)
        sides += list((boxes[:, 2:] - boxes[:, :2]).max(1))
    edges = [8, 12, 24, 64, 160, 640, 1501]
    for low, high, found, count in zip(
        edges,
        edges[1:],
        np.histogram(sides, edges, weights=np.array(hits, int))[0],
        np.histogram(sides, edges)[0],
        strict=False,
    ):
        print(f"| {low} to {high - 1} px | {found} of {count} found |")
    pixels, boxes = generate_scene(rng, (6000, 4500), np.concatenate([_sample_box_sizes(rng) for _ in range(12)]))
    shifted = (
        np.pad(pixels, ((y, 400 - y), (x, 400 - x), (0, 0)), constant_values=60)
        for x, y in rng.integers(400, size=(5, 2))
    )
    print(f"{len(boxes)} objects, counted under five shifts as", [len(model(moved, conf=conf)) for moved in shifted])


def huge(folder):
    train_model(out := folder / "oil-tanks-default", get_shared_path("data/oil-tanks"))
    tile = np.asarray(Image.open(min(get_shared_path("data/oil-tanks/images").iterdir())))[:2500, :2500]
    for count in (2, 4, 8):
        if not (file := folder / f"{count}.jpg").exists():
            file.write_bytes(call_in_subprocess(_encode_repeated_tile, tile, count))
        file.touch()
        seconds, peak_mb = time_command("predict", "--out", out, "--source", file)
        print(f"| {(2.5 * count) ** 2:.0f} megapixels | {seconds:.1f} s | {peak_mb} MB |", flush=True)


def _encode_repeated_tile(tile, count):
    return simplejpeg.encode_jpeg(np.tile(tile, (count, count, 1)), 90)


if __name__ == "__main__":
    for part in sys.argv[2:] or ["gain", "sahi", "sizes", "huge"]:
        globals()[part](Path(sys.argv[1] if sys.argv[1:] else "out/tiling").resolve())
