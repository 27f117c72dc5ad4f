"""The paths of the files and directories under OUT."""

from typing import Any

import msgspec

from yolobatch.storage import Location, compute_digest
from yolobatch.workspace.managed_directory import STATE_DIRECTORY as STATE_DIRECTORY
from yolobatch.workspace.managed_directory import ManagedDirectory, ManagedLocation
from yolobatch.workspace.managed_directory import check_format_version as check_format_version

REPLACEMENT = "replacement"  # the subdirectory of a run in which --overwrite trains


class Workspace:
    def __init__(self, out: str, name: str, is_holdout: bool = False) -> None:
        """With `is_holdout`, the dataset is prepared in a separate directory, and OUT/dataset is not modified."""
        self.out, self.name, self.is_holdout = Location.from_url(out), name, is_holdout
        self.dataset = self.out / "dataset"
        self.state = self.out / STATE_DIRECTORY
        self.dataset_files = ManagedDirectory(self.dataset, self.state / "receipts", self.out)
        self.run_files = self._manage_directory(self.out / "runs" / name)
        self.run: Location = ManagedLocation(self.run_files.root, self.run_files)
        self.run_state = self.run / STATE_DIRECTORY

        self.holdouts = self.state / "holdouts"
        self.preparation = self.holdouts / name if is_holdout else self.state
        self.index = self.preparation / "index" / "tasks.msgpack"
        self.reused = self.preparation / "index" / "reused.results"
        self.unpacked = self.preparation / "unpacked"
        self.converted = self.preparation / "convert"
        self.manifest = self.preparation / "split" / "manifest.msgpack"
        self.sources = self.preparation / "split" / "sources.msgpack"
        self.label_digests = self.preparation / "split" / "labels.msgpack"
        self.images = self.state / "images"
        self.store_format = self.state / "store.json"
        self.lost_images = self.state / "lost-images.json"
        self.versions = self.state / "versions"
        self.catalog = self.state / "versions.json"
        self.splits = self.state / "splits"
        self.packs = self.state / "pack"
        self.inputs = self.state / "inputs"

        self.best_weights = self.run / "weights" / "best.safetensors"
        self.last_weights = self.run / "weights" / "last.safetensors"
        self.checkpoints = [self.run_state / f"checkpoint-{index}" for index in range(2)]
        self.run_metadata = self.run_state / "record.json"
        self.error_analysis = self.run_state / "evaluate/mistakes.json"
        self.submission_record = self.state / f"history/{name}.json"

    def __reduce__(self) -> tuple[type, tuple[str, str, bool]]:
        return Workspace, (self.out.url, self.name, self.is_holdout)

    def get_main_workspace(self) -> "Workspace":
        """Return the workspace of the same run with OUT's main dataset preparation instead of a holdout's."""
        return Workspace(self.out.url, self.name) if self.is_holdout else self

    def get_replacement(self, step: str = "") -> "Workspace":
        """Return the workspace in which --overwrite builds the run's model or, if given, the sweep `step`."""
        return Workspace(self.out.url, f"{self.name}/{REPLACEMENT}{f'-{step}' if step else ''}")

    def get_prediction_directory(self, source: str) -> Location:
        """Return the output directory for `source`. A digest distinguishes sources with the same name."""
        location = Location.from_url(source)
        return self.run_files.root / f"predictions/{location.name[:100]}-{compute_digest(str(location).encode())[:6]}"

    def manage_prediction_files(self, source: str) -> ManagedDirectory:
        return self._manage_directory(self.get_prediction_directory(source))

    def manage_review_files(self) -> ManagedDirectory:
        return self._manage_directory(self.run_files.root / "review")

    def get_pack_directory(self, img_size: int) -> Location:
        return self.packs / str(img_size)

    def get_pack_marker_directory(self, img_size: int, version_id: str) -> Location:
        return self.get_pack_directory(img_size) / version_id

    def _manage_directory(self, directory: Location) -> ManagedDirectory:
        return ManagedDirectory(directory, directory / f"{STATE_DIRECTORY}/receipts", self.out)


def format_shard_name(shard: int, shards: int) -> str:
    return f"{shard}-of-{shards}"


def write_json(file: Location, value: Any) -> None:
    file.write(encode_json(value))


def encode_json(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def read_json(file: Location) -> Any:
    return msgspec.json.decode(file.read())
