"""Staging image cache shards on the machine that reads them."""

import shutil
from contextlib import suppress
from pathlib import Path

from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.pack import (
    get_keys_file,
    is_cache_shard_intact,
    list_cache_shards,
    make_cache_key,
    write_cache_shard,
    write_keys,
)
from yolobatch.data.store.tiling import Tiling
from yolobatch.errors import UserError
from yolobatch.runtime.console import log
from yolobatch.runtime.threads import map_concurrently
from yolobatch.storage import Location

_THREAD_COUNT = 4


def stage_cache_shards(
    dataset: Dataset, img_size: int, temporary_directory: Path, on_cluster: bool, tiling: Tiling | None = None
) -> list[Path]:
    """Return the verified local paths of the cache shards that `dataset` needs.

    A corrupt shard is fetched again and, if it is still corrupt, rebuilt.
    """
    directory = dataset.workspace.get_pack_directory(img_size)
    records = {make_cache_key(record, img_size, tiling): record for record in dataset.load_manifest().image_records}
    selected, missing = _select_cache_shards(list_cache_shards(directory), set(records))
    if missing:  # they were in a corrupt shard, which another version's job has replaced
        keys = sorted(missing)
        selected[write_cache_shard(dataset, img_size, {key: records[key] for key in keys}, tiling).name] = keys
    should_copy = (
        on_cluster
        and directory.is_local
        and _should_copy_locally([directory / name for name in selected], temporary_directory)
    )

    def fetch_shard(shard_file: Location, keys: list[str]) -> Path | None:
        with suppress(FileNotFoundError):
            path = (
                Path(shutil.copy(shard_file.path, temporary_directory))
                if should_copy
                else shard_file.fetch_local_file(temporary_directory)
            )
            if is_cache_shard_intact(path):
                if should_copy or not shard_file.is_local:
                    write_keys(Location.from_url(path), keys)
                return path
        return None

    def stage_shard(name: str) -> Path:
        shard_file, keys = directory / name, selected[name]
        if path := fetch_shard(shard_file, keys) or fetch_shard(shard_file, keys):
            return path
        log.info(f"{shard_file} is damaged or missing; packing it again.")
        required_records = {key: records[key] for key in keys if key in records}
        rebuilt_file = write_cache_shard(dataset, img_size, required_records, tiling)
        if not (path := fetch_shard(rebuilt_file, list(required_records))):
            raise UserError(
                f"{rebuilt_file} is damaged each time that it is read into {temporary_directory}. Check both disks."
            )
        if rebuilt_file.name != name:
            get_keys_file(shard_file).remove()
        return path

    return list(map_concurrently(stage_shard, list(selected), _THREAD_COUNT))


def _select_cache_shards(
    keys_by_shard: dict[str, list[str]], missing: set[str]
) -> tuple[dict[str, list[str]], set[str]]:
    """Return the shards that hold keys in `missing`, largest overlap first, and the keys that no shard holds."""
    selected = {}
    for name in sorted(keys_by_shard, key=lambda name: -len(missing.intersection(keys_by_shard[name]))):
        if not missing.isdisjoint(keys_by_shard[name]):
            selected[name] = keys_by_shard[name]
            missing.difference_update(keys_by_shard[name])
    return selected, missing


def _should_copy_locally(files: list[Location], temporary_directory: Path) -> bool:
    """Return whether to copy `files` from a shared filesystem to the node-local `temporary_directory`.

    It must have enough free space, and must not be on tmpfs, which counts against the job's memory limit.
    """
    import psutil

    paths = [Path(file.path) for file in files if file.exists()]
    if not paths or paths[0].stat().st_dev == temporary_directory.stat().st_dev:
        return False
    mounts = [
        mount
        for mount in psutil.disk_partitions(all=True)
        if temporary_directory.resolve().is_relative_to(mount.mountpoint)
    ]
    in_memory = any(mount.fstype == "tmpfs" for mount in sorted(mounts, key=lambda mount: len(mount.mountpoint))[-1:])
    return (
        not in_memory and 2 * sum(path.stat().st_size for path in paths) < shutil.disk_usage(temporary_directory).free
    )
