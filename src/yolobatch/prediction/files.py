"""The scan step, and the data passed from it to the predict and collect steps. Does not import torch."""

from collections import Counter
from collections.abc import Collection
from pathlib import PurePosixPath

import msgspec
from msgspec import Struct

from yolobatch.config.options import PredictOptions
from yolobatch.data.discovery.media import VIDEO_SUFFIXES, list_media
from yolobatch.data.discovery.source import Listing, compute_listing_digest, get_suffix
from yolobatch.data.formats.pairing import fold_case
from yolobatch.data.formats.unique_names import reserve_hashed_stem
from yolobatch.imaging.tone_mapping import ToneMap
from yolobatch.inference.thresholds import read_class_confidences
from yolobatch.prediction.active_learning import SelectionFeatures
from yolobatch.storage import Location, Stat
from yolobatch.structures.tables import DetectionTable
from yolobatch.workspace.layout import STATE_DIRECTORY, Workspace, format_shard_name
from yolobatch.workspace.managed_directory import UNVERIFIED, ManagedDirectory

_RULES_VERSION = "2"  # of postprocessing and output names: increment when the same options give other results
_PRELABEL_DIRECTORIES = ("picked", "prelabelled")
OUTPUT_NAMES = (
    "labels",
    "pictures",
    "classes.txt",
    "counts.csv",
    "detections.json",
    "images.json",
    *_PRELABEL_DIRECTORIES,
)
CONFLICT_HINT = "Move or rename that directory to keep your work. The same command then repeats the prediction."


class MediaFile(Struct, array_like=True):
    path: str  # relative to the source; empty if the source is this file
    name: str
    stem: str  # of the output files
    size_bytes: int = 0

    @property
    def is_video(self) -> bool:
        return get_suffix(self.name) in VIDEO_SUFFIXES

    @property
    def rendered_path(self) -> str:
        return f"pictures/{self.stem}.{'mp4' if self.is_video else 'jpg'}"

    def get_label_path(self, frame: int | None = None) -> str:
        if frame is None:
            return f"labels/{self.stem}.txt"
        suffix = "" if self.stem == self.name else self.name[self.name.rfind(".") :]
        return f"labels/{self.stem}{suffix}/{frame:06d}.txt"

    def get_location(self, source: Location) -> Location:
        return source / self.path if self.path else source


class FrameResult(Struct, array_like=True):
    """The prediction for one image or video frame."""

    name: str
    frame: int | None
    width: int
    height: int
    rows: bytes  # an encoded DetectionTable, with an image id of 0
    capped: bool = False
    traits: SelectionFeatures | None = None  # with --pick

    @property
    def detections(self) -> DetectionTable:
        return DetectionTable.from_bytes(self.rows)


class ShardResult(Struct):
    classes: list[str]
    frames: list[FrameResult]
    skipped: list[tuple[str, str]]  # name and reason
    seen: bytes = b""  # with --pick: the keys of the images that the model was trained on
    tone_map: ToneMap | None = None  # the model's


def list_inputs(options: PredictOptions, workspace: Workspace) -> Listing:
    return _add_threshold_inputs(list_media(options, workspace), options)


def _add_threshold_inputs(media: Listing, options: PredictOptions) -> Listing:
    """Add the threshold file's contents and _RULES_VERSION to `media`, so that changes invalidate predictions."""
    media = media | {"--rules": Stat(0, _RULES_VERSION)}
    if not isinstance(options.conf, str):
        return media
    return media | {"--conf": Stat(0, repr(sorted(read_class_confidences(options.conf).items())))}


def scan_source(options: PredictOptions, workspace: Workspace) -> str:
    """List the source, remove its previous predictions, and return the digest of the listing."""
    listing, directory = list_media(options, workspace), workspace.get_prediction_directory(options.source)
    is_single_file, stems = Location.from_url(options.source).get_kind() == "file", assign_output_stems(listing)
    media_files = [
        MediaFile("" if is_single_file else name, name, stem, listing[name].size) for name, stem in stems.items()
    ]
    planned = [media.get_label_path() for media in media_files if not (media.is_video or options.label_format)]
    planned += [media.rendered_path for media in media_files if options.pictures]
    results = open_results_directory(options, workspace)
    # Files that a labelling tool saved in these directories must not be mixed with a new set of images.
    planned += results.list_files(_PRELABEL_DIRECTORIES)
    results.remove_stale_files(OUTPUT_NAMES, dict.fromkeys(planned, ""), CONFLICT_HINT)
    for name in ("predict", "collect"):
        (directory / f"{STATE_DIRECTORY}/{name}").remove()
    (directory / f"{STATE_DIRECTORY}/items.msgpack").write(msgspec.msgpack.encode(media_files))
    return compute_listing_digest(_add_threshold_inputs(listing, options))


def assign_output_stems(paths: Collection[str]) -> dict[str, str]:
    """Return a stem for each source path, such that no output collides with another output or a directory.

    The stem is the first unused one of: the path without its suffix, the full path, and the path without its suffix
    plus a digest.
    """
    stems = {path: path.rpartition(".")[0] or path for path in paths}
    use_counts = Counter(map(fold_case, stems.values()))
    parents = {fold_case(path.rpartition("/")[0]) for path in paths}
    for directory in {str(ancestor) for parent in parents for ancestor in PurePosixPath(parent, "_").parents}:
        if (suffix := get_suffix(directory)) in {".txt", ".jpg", *VIDEO_SUFFIXES}:
            use_counts.update([directory, directory.removesuffix(suffix)])
    used_stems = set(use_counts)
    for path in [path for path, stem in stems.items() if use_counts[fold_case(stem)] > 1]:
        stems[path] = reserve_hashed_stem(stems[path], path, used_stems) if fold_case(path) in used_stems else path
        used_stems.add(fold_case(path))
    return stems


def open_results_directory(options: PredictOptions, workspace: Workspace) -> ManagedDirectory:
    files = workspace.manage_prediction_files(options.source)

    def get_legacy_checksums() -> dict[str, str]:
        scanned = (files.root / f"{STATE_DIRECTORY}/items.msgpack").exists()
        return dict.fromkeys(files.list_files(OUTPUT_NAMES), UNVERIFIED) if scanned else {}

    files.initialize_checksums(get_legacy_checksums)
    return files


def read_media_files(directory: Location, shard: int, shard_count: int) -> list[MediaFile]:
    media_files = msgspec.msgpack.decode((directory / f"{STATE_DIRECTORY}/items.msgpack").read(), type=list[MediaFile])
    return media_files[len(media_files) * shard // shard_count : len(media_files) * (shard + 1) // shard_count]


def get_shard_path(directory: Location, shard: int, shard_count: int) -> Location:
    return directory / f"{STATE_DIRECTORY}/predict/{format_shard_name(shard, shard_count)}.msgpack"
