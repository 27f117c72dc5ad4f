"""Preparing and packing after 1% more images have been added, beside doing so from nothing.

python -m tests.benchmarks.growth [--images 20000] [--folder KEPT_BETWEEN_RUNS] [--img-size 320] [--release COMMIT]
    [--width 640] [--s3]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.benchmarks.generated import write_photo_dataset
from tests.benchmarks.prepare_speed import MEASURE
from tests.harness import ROOT, read_json
from tests.release import RELEASE, check_out
from tests.servers import build_s3_environment, create_minio_server, record_requests


def time_module(module, *arguments, code=None):
    """Seconds on the clock and of CPU in all processes, and the peak memory of the largest in MB."""
    environment = os.environ | ({"PYTHONPATH": str(code)} if code else {})
    command = [sys.executable, "-S", "-c", MEASURE, sys.executable, "-m", module, *map(str, arguments)]
    os.sync()
    started, used = time.perf_counter(), sum(os.times()[2:4])
    peak = int(subprocess.check_output(command, env=environment))
    return time.perf_counter() - started, sum(os.times()[2:4]) - used, peak


def check_out_and_compile(commit, folder):
    check_out(commit, folder)
    time_module("compileall", folder / "src")
    return folder / "src"


def link_source_files(photos, source, numbers):
    for folder, suffix in (("images", "jpg"), ("Annotations", "xml")):
        (source / folder).mkdir(parents=True, exist_ok=True)
        for number in numbers:
            (source / f"{folder}/{number:06d}.{suffix}").hardlink_to(photos / f"{folder}/{number:06d}.{suffix}")


def print_comparison(name, seconds, other_name, other):
    ratios = [theirs / ours for ours, theirs in zip(seconds, other, strict=True)]
    print(f"{other_name:<26}{other[0]:7.1f} s, {other[1]:7.1f} s of CPU, {other[2]} MB")
    print(f"{name:<26}{seconds[0]:7.1f} s, {seconds[1]:7.1f} s of CPU, {seconds[2]} MB", end="")
    print(f": {ratios[0]:.2f}x, by CPU {ratios[1]:.2f}x", flush=True)


def count_s3_requests(directory, source, delivery, add_to_source):
    """Print the requests of a first preparation into a bucket on loopback, and of the two ways to add 1%."""
    with create_minio_server(directory) as server, record_requests(server.address) as proxy:
        os.environ.update(build_s3_environment(proxy))

        def count_requests(*data):
            proxy.requests.clear()
            time_module("yolobatch", "prepare", *data, "--out", "s3://bucket/out")
            return len(proxy.requests)

        first_count = count_requests("--data", source)
        print(f"{'prepare on S3':<26}{first_count:7} requests")
        counts = {"1% as a second source": count_requests("--data", source, "--data", delivery)}
        count_requests("--data", source)
        add_to_source()
        counts["1% in the same source"] = count_requests("--data", source)
        for name, count in counts.items():
            print(f"{name:<26}{count:7} requests: {count / first_count:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--img-size", type=int, default=320, help="of the packs; 0 packs nothing")
    parser.add_argument("--release", default=RELEASE, help="the commit to compare a first preparation with")
    parser.add_argument("--width", type=int, default=640, help="of the images")
    parser.add_argument("--s3", action="store_true", help="count requests to MinIO instead of timing")
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    count, total = options.images, options.images * 101 // 100
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        scratch = Path(name)
        folder = (options.folder or scratch) / f"{total}-{options.width}px"
        photos = write_photo_dataset(folder, total, 2.5, ["voc"], options.width)["voc"]
        source, delivery, out = scratch / "source", scratch / "delivery", scratch / "out"
        prepare = ["yolobatch", "prepare", "--data", source, "--out", out]
        pack = ["yolobatch.jobs.pack", "--out", out, "--img-size", options.img_size]

        link_source_files(photos, source, range(count))
        link_source_files(photos, delivery, range(count, total))
        add_to_source = partial(shutil.copytree, delivery, source, dirs_exist_ok=True)
        if options.s3:
            count_s3_requests(scratch / "s3", source, delivery, add_to_source)
            return
        time_module("compileall", ROOT / "src", ROOT / "jobs")  # as the release is, and as an installed package is
        # Each has its own OUT: ext4 is slow to create files just after many have been deleted.
        released = time_module(
            *prepare[:-1], scratch / "released", code=check_out_and_compile(options.release, scratch / "release")
        )
        first = time_module(*prepare)
        print_comparison("prepare", first, f"prepare, {options.release}", released)
        first_pack = time_module(*pack) if options.img_size else None
        prepare_other_out = [*prepare[:-1], scratch / "other"]
        other_first = time_module(*prepare_other_out)
        print_comparison(
            "1% as a second source", time_module(*prepare_other_out, "--data", delivery), "prepare", other_first
        )
        add_to_source()
        print_comparison("1% in the same source", time_module(*prepare), "prepare", first)
        assert sum(read_json(out / "dataset/audit.json")["images"].values()) == total
        if first_pack:
            print_comparison("pack, 1% added", time_module(*pack), "pack", first_pack)


if __name__ == "__main__":
    main()
