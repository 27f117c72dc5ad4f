"""Helpers that prepare generated sources and read the result as an external tool would."""

from collections import Counter

import numpy as np
import yaml
from PIL import Image

from tests.formats import write_files
from tests.harness import read_json, yolobatch


class PreparedDataset:
    def __init__(self, directory, text=""):
        self.folder, self.text = directory, text
        self.audit = read_json(directory / "audit.json")
        self.classes = yaml.safe_load((directory / "data.yaml").read_bytes())["names"]
        self.images = {file.stem: file for file in directory.glob("images/*/*")}
        self.splits = {stem: file.parent.name for stem, file in self.images.items()}
        self.kinds = Counter(finding["kind"] for finding in self.audit["findings"])

        labels = list(directory.glob("labels/*/*"))
        boxes = self.audit["boxes"]
        assert {(file.parent.name, file.stem) for file in labels} == {(split, k) for k, split in self.splits.items()}
        assert Counter(self.splits.values()) == +Counter(self.audit["images"])
        assert boxes["read"] == boxes["kept"] + boxes["dropped"] and boxes["dropped"] >= 0
        assert boxes["kept"] == sum(len(file.read_text().splitlines()) for file in labels)

    def rows(self, stem):
        text = (self.folder / f"labels/{self.splits[stem]}/{stem}.txt").read_text()
        return np.array(text.split(), float).reshape(-1, 5)

    def boxes(self, stem):
        """Return (class name, x0, y0, x1, y1) for each box, in pixels of the stored image."""
        with Image.open(self.images[stem]) as image:
            size = np.array(image.size)
        return [
            (
                self.classes[int(row[0])],
                *(np.array([row[1:3] - row[3:] / 2, row[1:3] + row[3:] / 2]) * size).round(3).ravel().tolist(),
            )
            for row in self.rows(stem)
        ]

    def named(self, split):
        return {stem for stem, image_split in self.splits.items() if image_split == split}


def find_links(directory):
    return [file for file in directory.rglob("*") if file.is_symlink() or (file.is_file() and file.stat().st_nlink > 1)]


def read_version_images(dataset):
    return {record.name: dataset.try_read_image(record) for record in dataset.load_manifest().image_records}


def run_prepare(directory, files, *options, data=""):
    write_files(directory / "source", files)
    return yolobatch(
        "prepare", "--data", directory / "source" / data, "--out", directory / "out", "--shards", 1, *options
    )


def prepare_dataset(directory, files, *options, data=""):
    return PreparedDataset(
        directory / "out/dataset", run_prepare(directory, files, *options, data=data).assert_succeeded()
    )
