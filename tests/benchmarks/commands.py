"""Every command and Python call, on a small and a large generated set, beside its peer. About 10 minutes on two cores.

python -m tests.benchmarks.commands

Each is a whole process, start-up included. The model is yolov5n at 320 px; after training, both sides use the peer's.
The Python functions repeat the commands in an OUT of their own. All runs on the CPU.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.benchmarks import peers
from tests.benchmarks.generated import generate_box_sizes, write_photo_dataset
from tests.benchmarks.prepare_speed import CONVERT, SCAN, time_command
from tests.classic import call_with_upstream
from tests.harness import COMMAND, get_shared_path, read_json

SIZE, COUNTS = 320, (100, 1000)
FIT = "import sys, numpy, yolobatch; yolobatch.fit_anchors(numpy.load(sys.argv[1]))"
LOAD = f"import sys, glob, yolobatch; yolobatch.load(sys.argv[1], img_size={SIZE})(glob.glob(sys.argv[2] + '/*'))"
CALL = "import sys, json, yolobatch; getattr(yolobatch, sys.argv[1])(**json.loads(sys.argv[2]))"


def time_yolobatch(*arguments):
    return time_command(*COMMAND, *map(str, arguments))


def time_python(program, *arguments):
    return time_command(sys.executable, "-c", program, *map(str, arguments))


def time_api_call(function, **options):
    return time_python(CALL, function, json.dumps(options, default=str))


def time_upstream(function, *arguments):
    started = time.perf_counter()
    peak = call_with_upstream(peers.measure_peak_memory, function, *arguments)
    return time.perf_counter() - started, peak


def measure_commands(count, folder):
    """Yields a name, our seconds and megabytes, and the peer's."""
    source, out = write_photo_dataset(folder, count, grain=3.5)["voc"], folder / "out"
    data, images, start = out / "dataset/data.yaml", source / "images", get_shared_path("weights/yolov5n.pt")
    model = ["--out", out, "--img-size", SIZE]
    keywords = {"out": folder / "python", "img_size": SIZE}

    (convert, _), (scan, peak) = (
        time_python(CONVERT, source, folder / "peer"),
        time_python(SCAN, folder / "peer", count),
    )
    yield (
        "prepare",
        time_yolobatch("prepare", "--data", source, "--out", out, "--val-fraction", 0.3),
        (convert + scan, peak),
    )
    yield (
        "prepare()",
        time_api_call("prepare", data=source, out=keywords["out"], val_fraction=0.3),
        (convert + scan, peak),
    )
    yield (
        "anchors",
        time_yolobatch("anchors", *model, "--weights", start),
        time_upstream(peers.fit_upstream_anchors, data, SIZE),
    )
    np.save(sizes := folder / "sizes.npy", generate_box_sizes("log-normal", 100 * count))
    yield (
        "fit_anchors(), 100 boxes an image",
        time_python(FIT, sizes),
        time_upstream(peers.fit_upstream_anchors, sizes, 640),
    )
    train = ["train", *model, "--weights", start, "--epochs", 1]
    trained = time_upstream(peers.train_upstream_yolov5, data, start, folder / "train", SIZE, 16, 1)
    yield "train, one epoch", time_yolobatch(*train), trained
    yield "train()", time_api_call("train", **keywords, weights=start, epochs=1), trained

    weights = folder / "train/exp/weights/last.pt"
    theirs, keywords = [*model, "--weights", weights, "--name", "theirs"], keywords | {"weights": weights, "name": "b"}
    scored = time_upstream(peers.validate_upstream, data, weights, folder / "val", SIZE)
    yield "evaluate", time_yolobatch("evaluate", *theirs), scored
    yield "evaluate()", time_api_call("evaluate", **keywords), scored
    found = time_upstream(peers.detect_upstream, images, weights, folder / "detect", SIZE, True)
    yield "predict", time_yolobatch("predict", *theirs, "--source", images), found
    yield "predict()", time_api_call("predict", **keywords, source=images), found
    yield (
        "load(), then a list",
        time_python(LOAD, weights, images),
        time_upstream(peers.call_upstream_model, weights, images, SIZE),
    )
    exported = time_upstream(peers.export_upstream, weights, SIZE)
    alone = ["--out", folder / "alone", *theirs[2:]]
    yield "export, with no dataset to score on", time_yolobatch("export", *alone), exported
    both = exported[0] + scored[0], max(exported[1], scored[1])
    yield "export", time_yolobatch("export", *theirs), both
    yield "export()", time_api_call("export", **keywords), both
    onnx = ["--out", out, "--name", "onnx", "--weights", out / "runs/theirs/export/model.onnx", "--source", images]
    found = time_upstream(
        peers.detect_upstream_exported, images, weights.with_suffix(".onnx"), folder / "detect", SIZE, True
    )
    yield "predict, on ONNX", time_yolobatch("predict", *onnx), found
    chain = trained[0] + both[0], max(trained[1], both[1])
    yield "run, one epoch", time_yolobatch("run", *train[1:], "--name", "whole"), chain
    yield "run()", time_api_call("run", **keywords | {"weights": start, "name": "whole"}, epochs=1), chain
    for name, arguments in list_standalone_commands(source, out, train).items():
        yield name, time_yolobatch(*arguments), None
    without_slurm = ["env", f"--chdir={folder}", "PATH=", *COMMAND]
    checked = ["--data", source, "--out", out, "--weights", start]
    for name, arguments in {"init": checked[:2], "doctor": checked, "cancel": checked[2:4]}.items():
        yield f"{name}, without SLURM", time_command(*without_slurm, name, *arguments), None


def list_standalone_commands(source, out, train):
    small = ["--out", out, "--weights", get_shared_path("weights/yolov5n.pt"), "--img-size", 128, "--epochs", 1]
    picking = ["--source", source / "images", "--pick", 20, "--label-format", "voc"]
    return {
        "train, when up to date": [*train, "--data", source],
        "predict --pick 20": ["predict", "--out", out, *picking],
        "export --int8 --nms": ["export", "--out", out, "--int8", "--nms"],
        "compare, two runs": ["compare", "--out", out, "exp", "whole"],
        "crossval, 2 folds at 128 px": ["crossval", *small, "--name", "folds", "--folds", 2],
        "review": ["review", "--out", out, "--name", "folds"],
        "evolve, 4 trials at 128 px": ["evolve", *small, "--name", "search", "--generations", 1, "--population", 4],
        **{name: [name, "--out", out] for name in ("runs", "status", "logs", "clean")},
        "--help": ["--help"],
    }


def format_cells(mine, theirs):
    peer = f"{theirs[0]:.1f} s, {theirs[1]} MB | {theirs[0] / mine[0]:.1f}x" if theirs else "|"
    return f"{mine[0]:.{1 if mine[0] > 1 else 2}f} s, {mine[1]} MB | {peer}"


def main():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    rows = {}
    with tempfile.TemporaryDirectory() as scratch:
        for count in COUNTS:
            for name, mine, theirs in measure_commands(count, Path(scratch, str(count))):
                rows.setdefault(name, []).append(format_cells(mine, theirs))
                print(f"{count} images, {name}: {rows[name][-1]}", file=sys.stderr)
        demo = time_yolobatch("demo", "--out", Path(scratch, "demo"))
        scores = read_json(Path(scratch, "demo/runs/exp/metrics.json"))
    print(f"| Command | {' | '.join(f'{count:,} images: ours | Peer | Ratio' for count in COUNTS)} |")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(row)} |")
    print(f"demo: {demo[0]:.0f} s, {demo[1]} MB, mAP50 {scores['map50']:.2f}, mAP50-95 {scores['map50_95']:.2f}")


if __name__ == "__main__":
    main()
