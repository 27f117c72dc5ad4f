"""Locating, listing and reading source files. A source is never written to."""

import functools
import itertools
import os
import posixpath
import tarfile
import tempfile
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import msgspec

from yolobatch.config.options import SourceOptions
from yolobatch.data.discovery.links import validate_output_location, validate_source_links
from yolobatch.data.discovery.yaml_paths import resolve_dataset_directory
from yolobatch.errors import UserError, redact_secrets
from yolobatch.storage import Location, Stat, compute_digest
from yolobatch.workspace.layout import STATE_DIRECTORY, Workspace, check_format_version

_NETPBM_SUFFIXES, TABLE_SUFFIXES = {".ppm", ".pgm", ".pnm"}, {".csv", ".tsv"}
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif", ".heic"}
    | _NETPBM_SUFFIXES
)
ANNOTATION_SUFFIXES = frozenset({".xml", ".json", ".txt", ".yaml", ".yml", ".names"} | TABLE_SUFFIXES)
_SUPPORTED_SUFFIXES = IMAGE_SUFFIXES | ANNOTATION_SUFFIXES

MAX_FILE_BYTES = 2 << 30
MAX_COMPRESSION_RATIO = 200  # unpacked size over packed size, for archives that unpack to more than 1 GB

SOURCES_FORMAT = 3
# By listing format, the suffixes whose modification token includes the ctime. An edit may preserve size and mtime.
_CTIME_SUFFIXES = {1: (), 2: tuple(ANNOTATION_SUFFIXES), SOURCES_FORMAT: tuple(_SUPPORTED_SUFFIXES)}
_UNLISTED_IN_FORMAT_1 = _NETPBM_SUFFIXES | TABLE_SUFFIXES

Listing = dict[str, Stat]


class Origin(NamedTuple):
    """One resolved `--data` argument."""

    root: Location  # a directory or an archive
    annotations: str | None  # the annotation file's path relative to `root`, if --data names one
    prefix: str  # prepended to its file paths in the joined listing of all sources


class PreparedFiles(msgspec.Struct, array_like=True):
    """The listing and file digests of the sources when they were last prepared."""

    listing: msgspec.Raw
    digests: msgspec.Raw  # a list of dicts, of the files that were read
    format: int = 1  # format 1 did not store this field


class Source:
    """A directory of source files. It records the digest of each file read, to detect content changes later."""

    def __init__(self, root: Location, files: Listing, encoding: str | None) -> None:
        self.root = root
        self.files = files
        self.encoding = encoding
        self.digests: dict[str, str] = {}

    def read_file(self, path: str) -> bytes:
        if path in self.files and self.files[path].size > MAX_FILE_BYTES:
            raise UserError(f"{self.root / path} is over the limit of {MAX_FILE_BYTES >> 30} GB. Split it into parts.")
        data = (self.root / path).read()
        self.digests[path] = compute_digest(data)
        return data

    def list_by_suffix(self, *suffixes: str) -> list[str]:
        """Return the paths with one of `suffixes`, in listing order."""
        return sorted(itertools.chain.from_iterable(self._by_suffix.get(suffix, ()) for suffix in suffixes))

    @functools.cached_property
    def _by_suffix(self) -> dict[str, list[str]]:
        paths_by_suffix = defaultdict(list)
        for path in self.files:
            paths_by_suffix[path[path.rfind(".") :].lower()].append(path)
        return paths_by_suffix

    def select_files(self, files: Listing) -> "Source":
        subset = Source(self.root, files, self.encoding)
        subset.digests = self.digests
        return subset


def get_suffix(path: str) -> str:
    return path[path.rfind(".") :].lower()


def build_source_prefixes(options: SourceOptions) -> list[str]:
    """Return a unique path prefix per source: its name, preceded by its ordinal if another source has that name."""
    if len(options.data) == 1:
        return [""]
    names = [redact_secrets(data).partition("?")[0].rstrip("/").rpartition("/")[2] for data in options.data]
    return [f"{name}/" if names.count(name) == 1 else f"{ordinal}-{name}/" for ordinal, name in enumerate(names, 1)]


def resolve_origins(options: SourceOptions, workspace: Workspace) -> list[Origin]:
    if not options.data:
        raise UserError("--data is required: give the directory, archive or URL of the labelled images.")
    origins = []
    for data, prefix in zip(map(Location.from_url, options.data), build_source_prefixes(options), strict=True):
        if (kind := data.get_kind()) is None:
            raise UserError(
                f"--data {data} does not exist. Give the directory that holds the images and their annotations."
            )
        suffix = get_suffix(data.name) if kind == "file" else ""
        if suffix in (".yaml", ".yml") and (directory := resolve_dataset_directory(data)).url != data.parent.url:
            origins.append(Origin(directory, os.path.relpath(data.path, directory.path), prefix))
        elif suffix in ANNOTATION_SUFFIXES:
            origins.append(Origin(data.parent, data.name, prefix))
        else:
            origins.append(Origin(data, None, prefix))
        validate_output_location("--data", origins[-1].root, [workspace.dataset, workspace.state], workspace)
    return origins


def list_source(options: SourceOptions, workspace: Workspace) -> Listing:
    """Return the joined listing of the files that the dataset depends on, across all sources."""
    origins, prepared = resolve_origins(options, workspace), _read_prepared_files(workspace)
    # Neither another kind of modification token nor file types that format 1 did not list count as a source change.
    listing_format = prepared.format if prepared else SOURCES_FORMAT
    listing = join_listings(origins, [list_origin(origin, workspace, listing_format) for origin in origins])
    if not prepared or listing_format > 1:
        return listing
    format_1_listing = {path: stat for path, stat in listing.items() if get_suffix(path) not in _UNLISTED_IN_FORMAT_1}
    return (
        format_1_listing
        if format_1_listing.keys() == msgspec.msgpack.decode(prepared.listing, type=Listing).keys()
        else listing
    )


def list_origin(origin: Origin, workspace: Workspace, listing_format: int = SOURCES_FORMAT) -> Listing:
    """Return the listing of `origin`. An archive is listed as one file."""
    use_ctime = listing_format == SOURCES_FORMAT
    if origin.root.get_kind() == "file":
        return {"archive": origin.root.stat(use_ctime)}
    files = list_directory(origin.root, workspace, listing_format)
    if origin.annotations and origin.annotations.startswith("../"):
        return {origin.annotations: (origin.root / origin.annotations).stat(use_ctime)} | files
    return files


def is_listing_complete(workspace: Workspace) -> bool:
    """Return whether `list_source` includes every supported file, which an older listing format may not."""
    return not (prepared := _read_prepared_files(workspace)) or prepared.format == SOURCES_FORMAT


def _read_prepared_files(workspace: Workspace) -> PreparedFiles | None:
    try:
        data = workspace.sources.read()
    except FileNotFoundError:
        return None
    check_format_version(
        workspace.sources, (prepared := msgspec.msgpack.decode(data, type=PreparedFiles)).format, SOURCES_FORMAT
    )
    return prepared


def join_listings(origins: list[Origin], listings: list[Listing]) -> Listing:
    if len(listings) == 1:
        return listings[0]
    pairs = zip(origins, listings, strict=True)
    return {origin.prefix + path: stat for origin, listing in pairs for path, stat in listing.items()}


def split_listing(origins: list[Origin], joined: Listing) -> list[Listing]:
    if len(origins) == 1:
        return [joined]
    prefixes = (origin.prefix for origin in origins)
    return [
        {path[len(prefix) :]: stat for path, stat in joined.items() if path.startswith(prefix)} for prefix in prefixes
    ]


def check_source(options: SourceOptions, workspace: Workspace) -> None:
    """Raise `UserError` if a local source directory has no image or JSON file. Stop listing at the first one."""
    for root, _, _ in resolve_origins(options, workspace):
        if root.is_local and root.get_kind() == "directory":
            paths = (path for path, _ in root.walk(is_ignored_file))
            if not any(get_suffix(path) in IMAGE_SUFFIXES or get_suffix(path) == ".json" for path in paths):
                raise make_no_images_error(root)


def make_no_images_error(root: Location) -> UserError:
    """Return the error for a `root` without images, naming its most common unsupported file type."""
    paths = (
        [path for path, _ in itertools.islice(root.walk(is_ignored_file), 10_000)]
        if root.get_kind() == "directory"
        else []
    )
    suffix_counts = Counter(
        get_suffix(path) for path in paths if not _has_supported_suffix(path) and "." in path.rpartition("/")[2]
    )
    message = f"There are no images under {root}."
    for suffix, count in suffix_counts.most_common(1):
        example = next(path for path in paths if get_suffix(path) == suffix)
        message += f" It holds {count} {suffix} files, such as {example}, which are not read: images may be JPEG, PNG, "
        message += "TIFF, BMP, WebP, GIF, AVIF or PPM."
    return UserError(f"{message} Give --data the directory that holds images and annotations.")


def list_directory(root: Location, workspace: Workspace, listing_format: int = SOURCES_FORMAT) -> Listing:
    walked_files = root.walk(is_ignored_file, _CTIME_SUFFIXES[listing_format])
    files = dict(
        sorted([file for file in walked_files if get_suffix(file[0]) in _SUPPORTED_SUFFIXES], key=itemgetter(0))
    )
    for path in itertools.filterfalse(str.isascii, files):
        require_utf8(path, root)
    # The current OUT or a previous one may be inside the source; its images must not be listed as input.
    output_prefixes = [
        path.removesuffix("dataset/audit.json") for path in files if path.endswith("/dataset/audit.json")
    ]
    output_prefixes = [prefix for prefix in output_prefixes if (root / (prefix + STATE_DIRECTORY)).exists()]
    if relative_output := workspace.out.relative_to(root):
        output_prefixes.append(relative_output + "/")
    if output_prefixes:
        files = {path: stat for path, stat in files.items() if not path.startswith(tuple(output_prefixes))}
    if root.relative_to(workspace.unpacked) is None:
        validate_source_links("--data", root, files, [workspace.dataset, workspace.unpacked, workspace.images])
    return files


def compute_listing_digest(listing: Listing) -> str:
    return compute_digest(msgspec.msgpack.encode(listing))


def list_changed_files(options: SourceOptions, workspace: Workspace, listing: Listing) -> list[str]:
    """Describe each file added, removed or changed since the last preparation. Touching or copying is no change."""
    if not (prepared := _read_prepared_files(workspace)):
        return []
    previous_listing = msgspec.msgpack.decode(prepared.listing, type=Listing)
    digest_groups = msgspec.msgpack.decode(prepared.digests, type=list[dict[str, str]])
    digests = {path: digest for group in digest_groups for path, digest in group.items()}
    origins = resolve_origins(options, workspace)

    def read_contents(path: str) -> bytes:
        origin = next(origin for origin in origins if path.startswith(origin.prefix))
        return (origin.root / path.removeprefix(origin.prefix)).read()

    def describe_change(path: str) -> str | None:
        if path not in previous_listing:
            return f"{path} was added"
        if path not in listing:
            return f"{path} was removed"
        is_unchanged = listing[path].size == previous_listing[path].size and (
            path not in digests or digests[path] == compute_digest(read_contents(path))
        )
        return None if is_unchanged else f"{path} was changed"

    candidates = sorted(
        path for path in listing.keys() | previous_listing.keys() if listing.get(path) != previous_listing.get(path)
    )
    slowest_root = min((origin.root for origin in origins), key=lambda root: root.is_local)
    return [description for description in slowest_root.map(describe_change, candidates) if description]


def unpack_archive(archive: Location, output_directory: Location) -> None:
    """Unpack `archive` in one sequential pass, because a compressed tar does not support random access."""
    output_directory.remove()
    max_total_bytes = max(1 << 30, MAX_COMPRESSION_RATIO * archive.stat().size)

    def iter_supported_members(temporary_directory: Path) -> Iterator[tuple[str, bytes]]:
        total_bytes, unpacked_paths = 0, set()
        for name, size, contents in archive.iterate_archive_members(temporary_directory):
            path = posixpath.normpath(name.replace("\\", "/")).lstrip("/")
            if ".." in path.split("/"):
                raise UserError(f"{archive} holds {name}, which points outside the archive. Pack the directory again.")
            if any(map(is_ignored_file, path.split("/"))) or not _has_supported_suffix(path):
                continue
            total_bytes += size
            if size > MAX_FILE_BYTES or total_bytes > max_total_bytes:
                raise UserError(
                    f"{archive} unpacks to more than its limit, at {name}. Unpack it and give the directory."
                )
            if path in unpacked_paths:
                raise UserError(f"{archive} holds {name} twice. Pack the directory again.")
            unpacked_paths.add(path)
            yield path, contents.read()

    try:
        with tempfile.TemporaryDirectory() as temporary_directory:
            output_directory.write_files(iter_supported_members(Path(temporary_directory)))
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise UserError(f"{archive} is not a directory, or a whole zip or tar archive ({reason}).") from error


def require_utf8(path: str, root: Location) -> str:
    try:
        path.encode()
    except UnicodeEncodeError:
        raise UserError(f"The name {path!a} under {root} is not UTF-8. Rename it, or use convmv.") from None
    return path


def _has_supported_suffix(path: str) -> bool:
    return get_suffix(path) in _SUPPORTED_SUFFIXES


def is_ignored_file(name: str) -> bool:
    return name[:1] == "." or name in {"__MACOSX", "@eaDir"}
