"""`yolobatch prepare` beside a plain conversion script followed by the ultralytics dataset scan.

python -m tests.benchmarks.prepare_speed [--images 20000] [--folder KEPT_BETWEEN_RUNS] [--no-peer]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.generated import write_photo_dataset
from tests.harness import COMMAND, read_json

# What the tutorials do, at its leanest: no split, no checks, and the images linked as one folder.
CONVERT = """
import os, sys, xml.etree.ElementTree as ElementTree
source, out = sys.argv[1:]
os.makedirs(f"{out}/labels")
os.symlink(f"{source}/images", f"{out}/images")
classes = [f"class{number:02d}" for number in range(20)]
for name in os.listdir(f"{source}/Annotations"):
    root = ElementTree.parse(f"{source}/Annotations/{name}").getroot()
    width, height = (int(root.find("size").find(side).text) for side in ("width", "height"))
    with open(f"{out}/labels/{name[:-4]}.txt", "w") as file:
        for found in root.iter("object"):
            if found.find("difficult").text != "1":
                box = found.find("bndbox")
                x0, y0, x1, y1 = (float(box.find(key).text) for key in ("xmin", "ymin", "xmax", "ymax"))
                row = (x0 + x1) / 2 / width, (y0 + y1) / 2 / height, (x1 - x0) / width, (y1 - y0) / height
                print(classes.index(found.find("name").text), *row, file=file)
"""
SCAN = """
import sys, time
from ultralytics.data.dataset import YOLODataset
started = time.perf_counter()
found = YOLODataset(f"{sys.argv[1]}/images", data={"names": dict.fromkeys(range(20), ""), "channels": 3}, augment=False)
assert len(found.labels) == int(sys.argv[2])
open(f"{sys.argv[1]}/seconds", "w").write(str(time.perf_counter() - started))
"""
# A process inherits its parent's peak memory, so a small one starts the command and reports on it.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


def time_command(*command):
    """Seconds, and the peak memory of the largest process in MB."""
    os.sync()
    started = time.perf_counter()
    peak = subprocess.check_output(
        [sys.executable, "-S", "-c", MEASURE, *command], env=os.environ | {"YOLO_OFFLINE": "1"}
    )
    return time.perf_counter() - started, int(peak)


def warm_page_cache(source):
    """Both sides start with the source in the page cache."""
    for folder, _, names in os.walk(source):
        for name in names:
            Path(folder, name).read_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--grain", type=float, default=2.5, help="noise in the images, which sets their size")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--formats", default="voc,coco,yolo")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        sources = write_photo_dataset(
            (options.folder or Path(scratch)) / f"{options.images}-{options.grain}",
            options.images,
            options.grain,
            {"voc", *options.formats.split(",")},
        )
        kilobytes, runs = (sources["voc"] / "images/000000.jpg").stat().st_size / 1000, {}
        for repeat in range(options.repeats):
            if not options.no_peer:
                out = Path(scratch, f"peer{repeat}")
                warm_page_cache(sources["voc"])
                convert, _ = time_command(sys.executable, "-c", CONVERT, sources["voc"], out)
                scan, peak = time_command(sys.executable, "-c", SCAN, out, str(options.images))
                runs.setdefault("script, then scan", []).append((convert + scan, peak))
                runs.setdefault("the same, less imports", []).append(
                    (convert + float((out / "seconds").read_text()), peak)
                )
            for kind in options.formats.split(","):
                out = Path(scratch, f"{kind}{repeat}")
                if not options.no_peer:
                    warm_page_cache(sources[kind])
                runs.setdefault(f"yolobatch, {kind}", []).append(
                    time_command(*COMMAND, "prepare", "--data", sources[kind], "--out", out)
                )
                assert sum(read_json(out / "dataset/audit.json")["images"].values()) == options.images
    print(f"{options.images} images of about {kilobytes:.0f} KB: median seconds (range), peak MB")
    for name, results in runs.items():
        seconds, peaks = zip(*results, strict=True)
        print(f"{name:<24}{statistics.median(seconds):7.1f} ({min(seconds):.1f}-{max(seconds):.1f}){max(peaks):7}")


if __name__ == "__main__":
    main()
