"""python -m tests.benchmarks.review_scale FOLDER [IMAGES]: the time of a review, and of picking, on 100,000 images.

Labels and detections are drawn, and all images share one file. FOLDER/review.html is the page.
"""

import random
import sys
from pathlib import Path
from time import process_time

import msgspec
import numpy as np

from tests.formats import make_jpeg
from tests.labelling.mistakes import inject_label_errors
from tests.labelling.test_review import generate_scenes, make_image_records
from yolobatch.data.store.catalog import Dataset, Provenance
from yolobatch.data.store.images import get_stored_image_file
from yolobatch.data.store.manifest import Manifest
from yolobatch.labelling.corrections import serialize_label_issues
from yolobatch.labelling.issues import find_label_issues
from yolobatch.prediction.active_learning import SelectionFeatures, select_for_labelling
from yolobatch.report.review import render_review_page
from yolobatch.storage import compute_digest
from yolobatch.workspace.layout import Workspace


def main(folder, count):
    labels, detections = generate_scenes(count, rng := random.Random(0))
    inject_label_errors(labels, dict.fromkeys(labels, (480, 480)), range(3), 0.05, rng)
    dataset, image = Dataset(Workspace(str(folder), "exp"), "drawn"), make_jpeg(0, (480, 480))
    entries = [msgspec.structs.replace(entry, digest=compute_digest(image)) for entry in make_image_records(labels)]
    get_stored_image_file(dataset.workspace, compute_digest(image)).write(image)
    details = Provenance(["drawn"], [0] * count, [entry.name for entry in entries], {}, False)
    dataset.write_metadata(msgspec.msgpack.encode(Manifest(list("abc"), entries)), b"{}", details)

    started = process_time()
    suspects = find_label_issues(entries, [detections])
    ranked = process_time()
    review = {
        "images": count,
        "likely": 0,
        "caveat": None,
        "suspects": serialize_label_issues(suspects, entries, "abc", dataset, {}),
    }
    page = render_review_page(review, [entries[suspect.image_index] for suspect in suspects[:300]], dataset)
    (folder / "review.html").write_text(page)
    print(f"{len(detections):,} detections: ranked in {ranked - started:.1f} CPU seconds")
    print(f"A page of {len(page) / 1e6:.1f} MB in {process_time() - ranked:.1f} CPU seconds")

    traits = [
        SelectionFeatures(rng.randbytes(192), [rng.randrange(3)], [doubt])
        for doubt in np.linspace(0, 2, count).tolist()
    ]
    started = process_time()
    select_for_labelling(traits, 500, lambda _: False)
    print(f"500 picks in {process_time() - started:.1f} CPU seconds")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 100_000)
