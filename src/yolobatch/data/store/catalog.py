"""Dataset versions. Each is immutable, and its id is the digest of its manifest, which covers all training data."""

from typing import Any

import msgspec
from msgspec import Struct, field

from yolobatch.data.preparation.results import read_versioned
from yolobatch.data.store.images import get_stored_image_file, read_verified_image
from yolobatch.data.store.manifest import ImageRecord, Manifest, read_manifest
from yolobatch.errors import UserError
from yolobatch.storage import Location, compute_digest
from yolobatch.workspace.layout import Workspace, check_format_version, read_json, write_json

CATALOG_FORMAT = PROVENANCE_FORMAT = 1


class Catalog(Struct):
    """The dataset versions that have been published in OUT/dataset."""

    ids: list[str] = field(default_factory=list)  # v1 first; `clean` removes none, so no version label is reused
    latest: str | None = None
    classes: list[str] = field(default_factory=list)  # the latest version's
    fresh_classes: list[str] = field(default_factory=list)  # the classes as they would be in a new OUT
    format: int = CATALOG_FORMAT


class Provenance(Struct):
    """The origin of a version's images. `source_numbers` and `paths` are in the order of the manifest's records."""

    sources: list[str]  # with secrets redacted
    source_numbers: list[int]
    paths: list[str]  # relative to the source
    groups: dict[str, int]
    split_supplied: bool
    split_from_history: bool = False
    format: int = PROVENANCE_FORMAT


def read_catalog(workspace: Workspace) -> Catalog:
    try:
        fields = read_json(workspace.catalog)
    except FileNotFoundError:
        return Catalog()
    check_format_version(workspace.catalog, fields["format"], CATALOG_FORMAT)
    return msgspec.convert(fields, Catalog)


def set_latest_dataset(dataset: "Dataset", classes: list[str], fresh_classes: list[str]) -> None:
    ids = list(dict.fromkeys([*read_catalog(dataset.workspace).ids, dataset.id]))
    write_json(dataset.workspace.catalog, Catalog(ids, dataset.id, classes, fresh_classes))


def find_latest_dataset(workspace: Workspace) -> "Dataset | None":
    latest = read_catalog(workspace).latest
    return dataset if latest and (dataset := Dataset(workspace, latest)).exists() else None


class Dataset:
    def __init__(self, workspace: Workspace, version_id: str) -> None:
        self.workspace, self.id = workspace, version_id
        self.directory = workspace.versions / version_id

    def __reduce__(self) -> tuple[type, tuple[Workspace, str]]:
        return Dataset, (self.workspace, self.id)

    def exists(self) -> bool:
        return self._resolve_manifest_file().exists()

    def load_manifest(self, single_cls: bool = False) -> Manifest:
        return read_manifest(self._resolve_manifest_file(), single_cls)

    def _resolve_manifest_file(self) -> Location:
        """Return this version's manifest file. In a dry run on an unmigrated OUT, that is the legacy manifest."""
        version_file, legacy_file = self.directory / "manifest.msgpack", self.workspace.get_main_workspace().manifest
        is_unmigrated = not version_file.exists() and legacy_file.exists() and not self.workspace.catalog.exists()
        return legacy_file if is_unmigrated and compute_digest(legacy_file.read()) == self.id else version_file

    def read_audit(self) -> dict[str, Any]:
        return read_json(self.directory / "audit.json")

    def read_provenance(self) -> Provenance:
        return read_versioned(self.directory / "details.msgpack", Provenance, PROVENANCE_FORMAT)

    def try_read_image(self, record: ImageRecord) -> bytes | None:
        """Return the encoded image of `record`, or None if no copy with its digest exists."""
        files = get_stored_image_file(self.workspace, record.digest), self.workspace.dataset / record.path
        return image.data if (image := read_verified_image(files, record.digest)) else None

    def read_image(self, record: ImageRecord) -> bytes:
        if (data := self.try_read_image(record)) is None:
            raise UserError(
                f"The image {record.name} of dataset {self.label} is missing from {self.workspace.images}, or damaged. "
                f"If the source still has it, move {self.workspace.dataset} elsewhere and run `yolobatch prepare`, "
                "which restores it."
            )
        return data

    def read_groups(self) -> dict[str, int]:
        """Return the group id by record name, for near-duplicates and images that share a --group-by match.

        Any other image is a group of one.
        """
        return self.read_provenance().groups

    def has_predefined_split(self) -> bool:
        """Return whether the split is predefined or, for a holdout, mostly taken from this OUT's split history."""
        provenance = self.read_provenance()
        return provenance.split_supplied or (
            self.workspace.is_holdout and (provenance.split_from_history or self.version_number > 0)
        )

    @property
    def version_number(self) -> int:
        """The 1-based version number, or 0 if the dataset has only been a holdout."""
        ids = read_catalog(self.workspace).ids
        return ids.index(self.id) + 1 if self.id in ids else 0

    @property
    def label(self) -> str:
        """The display name: `vN`, or an id prefix if the dataset has no version number."""
        return f"v{number}" if (number := self.version_number) else self.id[:8]

    def format_summary(self) -> str:
        counts = ", ".join(f"{count} {split}" for split, count in self.read_audit()["images"].items())
        return f"dataset {self.label} ({counts})"

    def write_metadata(self, manifest: bytes, audit: bytes, provenance: Provenance) -> None:
        (self.directory / "audit.json").write(audit)
        (self.directory / "details.msgpack").write(msgspec.msgpack.encode(provenance))
        (self.directory / "manifest.msgpack").write(manifest)
