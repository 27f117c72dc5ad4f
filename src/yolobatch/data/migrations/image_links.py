"""Replacing the links to source images that earlier releases put in the image store and in OUT/dataset.

Each link is replaced by a copy, a digest check and a rename, so a migration that is killed resumes at the next link.
"""

import errno
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from yolobatch.data.store.catalog import Dataset, find_latest_dataset
from yolobatch.data.store.images import get_stored_image_file, list_stored_digests
from yolobatch.errors import UserError
from yolobatch.runtime.console import log, show_progress_bar
from yolobatch.runtime.threads import map_concurrently
from yolobatch.storage import compute_digest
from yolobatch.storage.local_files import try_reflink
from yolobatch.workspace.layout import Workspace, check_format_version, read_json, write_json
from yolobatch.workspace.managed_directory import compute_file_digest

STORE_FORMAT, LOST_IMAGES_FORMAT = 2, 1  # a store of format 1 has links, and no file that states its format
_THREAD_COUNT = 8  # they mostly wait for fsync
_MAX_RESERVE_BYTES = 64 << 20
_MAX_LOGGED_NAMES = 20
_PARTIAL_SUFFIX = ".partial"


def needs_link_migration(workspace: Workspace) -> bool:
    """A holdout is exempt, so that an OUT without the free space to migrate can still be evaluated."""
    return not workspace.is_holdout and _may_have_links(workspace)


def validate_migration_space(workspace: Workspace) -> None:
    """Raise UserError before anything is modified if the migration would fill the disk."""
    if needs_link_migration(workspace):
        _Migration(workspace).validate_space()


def migrate_links(workspace: Workspace) -> None:
    """Replace the links by copies. Call it before listing the source: removing a hard link changes the file's ctime."""
    if not needs_link_migration(workspace):
        return
    migration = _Migration(workspace)
    migration.validate_space()
    migration.replace_links()
    if lost_images := _find_lost_images(workspace, migration.intact_digests):
        write_json(workspace.lost_images, {"format": LOST_IMAGES_FORMAT, "versions": lost_images})
        _log_lost_images(workspace, lost_images)
    write_json(workspace.store_format, {"format": STORE_FORMAT})


def get_versions_with_lost_images(workspace: Workspace) -> set[str]:
    """Return the ids of the versions whose cache shards may hold the last copy of an image."""
    if _may_have_links(workspace):
        names = filter(lambda name: _has_digest(_get_store_path(workspace, name), name), list_stored_digests(workspace))
        return set(_find_lost_images(workspace, set(names)))
    try:
        stored = read_json(workspace.lost_images)
    except FileNotFoundError:
        return set()
    check_format_version(workspace.lost_images, stored["format"], LOST_IMAGES_FORMAT)
    return set(stored["versions"])


class _Migration:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self.intact_digests = workspace, set[str]()
        records = latest.load_manifest().image_records if (latest := find_latest_dataset(workspace)) else []
        self._expected_digests = {Path(workspace.dataset.path, record.path): record.digest for record in records}
        # Release 0.1 had no store, so OUT/dataset may hold the only copy.
        self._published_paths = {image_digest: path for path, image_digest in self._expected_digests.items()}
        stored_names = {name for name in list_stored_digests(workspace) if not name.endswith(_PARTIAL_SUFFIX)}
        self._digests = sorted(stored_names | self._published_paths.keys())
        paths = map(Path(workspace.dataset.path).joinpath, workspace.dataset_files.list_files(["images"]))
        self._dataset_links = [path for path in paths if _is_link(path) and not path.is_dir()]

        copied_paths = list(self._dataset_links)
        for image_digest in self._digests:
            if _is_link(path := _get_store_path(workspace, image_digest)):
                copied_paths.append(path)
            elif not path.exists() and image_digest in self._published_paths:
                copied_paths.append(self._published_paths[image_digest])
        self._copied_paths = [path for path in copied_paths if path.exists()]
        self._required_bytes = sum(path.stat().st_size for path in self._copied_paths)

    def validate_space(self) -> None:
        if not self._copied_paths or self._required_bytes < shutil.disk_usage(self._workspace.state.path).free:
            return
        with suppress(OSError), tempfile.TemporaryFile(dir=self._workspace.state.path) as probe:
            if try_reflink(str(self._copied_paths[0]), probe.fileno()):
                return
        raise self._make_space_error()

    def replace_links(self) -> None:
        if not (self._digests or self._dataset_links):
            return
        if self._copied_paths:
            log.info(
                f"Replacing {len(self._copied_paths)} links to source images in {self._workspace.out} by copies "
                f"({self._required_bytes / 1e6:,.1f} MB). This is done once."
            )
        try:
            with (
                tempfile.TemporaryFile(dir=self._workspace.state.path) as reserve,
                show_progress_bar("Migrate", len(self._digests) + len(self._dataset_links)) as advance,
            ):
                # Free space does not show a quota. If one is reached, closing this file leaves space to evaluate.
                os.posix_fallocate(reserve.fileno(), 0, min(self._required_bytes // 20 + 1, _MAX_RESERVE_BYTES))
                for _ in map_concurrently(self._migrate_stored_image, self._digests, _THREAD_COUNT):
                    advance()
                for _ in map_concurrently(self._migrate_dataset_link, self._dataset_links, _THREAD_COUNT):
                    advance()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise self._make_space_error() from None
            raise

    def _migrate_stored_image(self, image_digest: str) -> None:
        path, published_path = _get_store_path(self._workspace, image_digest), self._published_paths.get(image_digest)
        if (_replace_with_copy(path, path, image_digest) if _is_link(path) else _has_digest(path, image_digest)) or (
            published_path and _replace_with_copy(path, published_path, image_digest)
        ):
            self.intact_digests.add(image_digest)
        else:
            path.unlink(missing_ok=True)

    def _migrate_dataset_link(self, path: Path) -> None:
        if not _is_link(path):  # its other hard link was in the store
            return
        if expected_digest := self._expected_digests.get(path):
            source_path = _get_store_path(self._workspace, expected_digest)
            if not _replace_with_copy(path, source_path, expected_digest):
                path.unlink()  # it was overwritten, and its new contents remain at the link's source
        elif path.exists():  # left by a preparation that was killed, or added by the user
            _replace_with_copy(path, path, compute_file_digest(str(path)))
        else:
            path.unlink()

    def _make_space_error(self) -> UserError:
        return UserError(
            f"The images in {self._workspace.out} are links to the source. Before a dataset is written there they "
            f"must be replaced by copies, which need up to {self._required_bytes / 1e6:,.1f} MB of free space. Free "
            "that space, for example with `yolobatch clean`, and run the command again, or choose another --out. "
            "Finished runs can still be evaluated and exported."
        )


def _may_have_links(workspace: Workspace) -> bool:
    if not workspace.out.is_local:
        return False
    try:
        check_format_version(workspace.store_format, read_json(workspace.store_format)["format"], STORE_FORMAT)
    except FileNotFoundError:
        return True
    return False


def _get_store_path(workspace: Workspace, image_digest: str) -> Path:
    return Path(get_stored_image_file(workspace, image_digest).path)


def _is_link(path: Path) -> bool:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return False
    return stat.S_ISLNK(status.st_mode) or status.st_nlink > 1


def _has_digest(path: Path, expected_digest: str) -> bool:
    return path.exists() and compute_file_digest(str(path)) == expected_digest


def _replace_with_copy(path: Path, source_path: Path, expected_digest: str) -> bool:
    """Return False, and leave `path` as it is, unless `source_path` has `expected_digest`."""
    # The name is fixed, so that a resumed migration removes the partial copy that a kill has left.
    partial_path = path.with_name(f".{compute_digest(os.fsencode(path.name))}{_PARTIAL_SUFFIX}")
    try:
        if not source_path.exists():
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("wb") as file:
            if not try_reflink(str(source_path), file.fileno()):
                with source_path.open("rb") as source_file:
                    shutil.copyfileobj(source_file, file)
                file.flush()
            os.fsync(file.fileno())
        if is_intact := _has_digest(partial_path, expected_digest):
            partial_path.replace(path)
        return is_intact
    finally:
        partial_path.unlink(missing_ok=True)


def _find_lost_images(workspace: Workspace, intact_digests: set[str]) -> dict[str, list[str]]:
    """Return, by version id, the names of the images that are not among `intact_digests`."""
    datasets = filter(
        Dataset.exists, (Dataset(workspace, version_id) for version_id in workspace.versions.list_names())
    )
    names_by_version = {
        dataset.id: sorted(
            record.name for record in dataset.load_manifest().image_records if record.digest not in intact_digests
        )
        for dataset in datasets
    }
    return {version_id: names for version_id, names in names_by_version.items() if names}


def _log_lost_images(workspace: Workspace, lost_images: dict[str, list[str]]) -> None:
    for version_id, names in lost_images.items():
        ellipsis = ", ..." if len(names) > _MAX_LOGGED_NAMES else ""
        log.warning(
            f"Dataset {Dataset(workspace, version_id).label} has lost {len(names)} images, which were overwritten or "
            f"deleted while they were links: {', '.join(names[:_MAX_LOGGED_NAMES])}{ellipsis}. Its packs are kept. "
            f"{workspace.lost_images} lists them all."
        )
