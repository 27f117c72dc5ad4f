"""How long a first submission takes, and staging from S3 beside fetching the images one by one.

sudo slurm/devcluster .venv/bin/python -m tests.benchmarks.cluster_speed
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.generated import write_photo_dataset
from tests.benchmarks.inference_speed import measure_seconds
from tests.benchmarks.training_speed import run_command
from tests.cluster.site import DEV_PROFILE
from tests.harness import get_shared_path
from tests.servers import build_s3_environment, create_minio_server
from yolobatch.data.store.catalog import find_latest_dataset
from yolobatch.data.store.staging import stage_cache_shards
from yolobatch.storage import Location
from yolobatch.workspace.layout import Workspace

STAGED_IMAGES = 2000


def measure_submission(folder):
    subprocess.run(["scontrol", "update", "partition=dev", "state=down"], check=True)
    for count in (100, 100_000):
        (source := folder / str(count)).mkdir()
        for number in range(count):  # a submission reads none of them
            (source / f"{number}.jpg").touch(), (source / f"{number}.xml").touch()
        options = [
            "--data",
            source,
            "--weights",
            get_shared_path("weights/yolov5n.pt"),
            "--gpus",
            8,
            "--cluster",
            DEV_PROFILE,
        ]
        times = [
            measure_seconds(run_command, "run", *options, "--out", folder / f"out-{count}-{turn}") for turn in range(3)
        ]
        print(f"Submitting {count} images: {statistics.median(times):.2f} s", flush=True)


def measure_staging(folder):
    source, out = write_photo_dataset(folder / "source", STAGED_IMAGES, grain=4.5)["voc"], "s3://bucket/out"
    with create_minio_server(folder / "s3") as server:
        os.environ.update(build_s3_environment(server))
        run_command("prepare", "--data", source, "--out", out)
        subprocess.run([sys.executable, "-m", "yolobatch.jobs.pack", "--out", out, "--shards", "8"], check=True)
        workspace = Workspace(out, "exp")
        dataset = find_latest_dataset(workspace)
        files = [workspace.dataset / entry.path for entry in dataset.load_manifest().image_records]
        ours = measure_seconds(stage_cache_shards, dataset, 640, folder, False)
        in_turn = measure_seconds(lambda: [file.read() for file in files])
        at_once = measure_seconds(lambda: list(workspace.out.map(Location.read, files)))
    print(f"Staging and checking {len(files)} packed images: {ours:.2f} s")
    print(
        f"One by one: {in_turn:.1f} s, {in_turn / ours:.0f}x. Sixteen at a time: {at_once:.1f} s, {at_once / ours:.0f}x"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure_submission(Path(scratch))
        measure_staging(Path(scratch))
