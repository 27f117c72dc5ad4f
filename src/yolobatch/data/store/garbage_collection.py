"""Finding the dataset versions, stored images and cache shards that are no longer referenced."""

from collections.abc import Collection

from yolobatch.data.migrations.image_links import get_versions_with_lost_images
from yolobatch.data.preparation.results import decode_result, read_previous_results
from yolobatch.data.store.catalog import Dataset, read_catalog
from yolobatch.data.store.images import get_stored_image_file, list_stored_digests
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.data.store.pack import CHUNK_KEY_SEPARATOR, list_cache_shards, make_cache_key
from yolobatch.storage import Location
from yolobatch.workspace.layout import Workspace


def list_unreferenced_files(workspace: Workspace, required_ids: Collection[str]) -> list[Location]:
    """Return, in deletion order, the files and directories that neither `required_ids` nor the latest version needs."""
    workspace = workspace.get_main_workspace()
    if workspace.manifest.exists() and not workspace.catalog.exists():  # it has yet to be migrated
        return []
    required_ids = {*required_ids, read_catalog(workspace).latest or "", *get_versions_with_lost_images(workspace)}
    versions = [name for name in workspace.versions.list_names() if Dataset(workspace, name).exists()]
    records = [
        record
        for name in versions
        if name in required_ids
        for record in Dataset(workspace, name).load_manifest().image_records
    ]

    # Markers and key lists precede the files they describe, so an interrupted deletion leaves none falsely complete.
    unreferenced = [workspace.holdouts] if workspace.holdouts.list_names() else []
    for img_size in filter(str.isdecimal, workspace.packs.list_names()):
        unreferenced += _list_unreferenced_shards(workspace, int(img_size), required_ids, records)
    unreferenced += (workspace.versions / name for name in workspace.versions.list_names() if name not in required_ids)

    # The next preparation assumes that the images of the previous one are in the store.
    digests = {record.digest for record in records}
    for result_record in read_previous_results(workspace):
        result = decode_result(result_record.result)
        digests.update([result.image.digest] if result.image else (sample.digest for sample in result.samples))
    return unreferenced + [
        get_stored_image_file(workspace, name) for name in list_stored_digests(workspace) if name not in digests
    ]


def _list_unreferenced_shards(
    workspace: Workspace, img_size: int, required_ids: set[str], records: list[ImageRecord]
) -> list[Location]:
    directory, keys = workspace.get_pack_directory(img_size), {make_cache_key(record, img_size) for record in records}
    digests = {record.digest for record in records}

    def is_referenced(key: str) -> bool:
        return key in keys or (CHUNK_KEY_SEPARATOR in key and key.partition(CHUNK_KEY_SEPARATOR)[0] in digests)

    referenced = {
        name.removesuffix(".pack")
        for name, shard_keys in list_cache_shards(directory).items()
        if any(map(is_referenced, shard_keys))
    }
    names = [
        name
        for name in directory.list_names()
        if name not in required_ids and name.rpartition(".")[0] not in referenced
    ]
    return [directory / name for name in sorted(names, key=lambda name: ("." in name, name.endswith(".pack")))]
