"""Helpers that run the dataset steps in-process, which is ten times faster than the command."""

import pytest

from tests.dataset.prepared import PreparedDataset
from tests.formats import write_files
from yolobatch.config.options import SplitOptions
from yolobatch.data.discovery.index import build_index
from yolobatch.data.preparation.convert import convert_shard
from yolobatch.data.splitting.split import split_dataset
from yolobatch.data.store.publish import scan_dataset_in_background, write_version
from yolobatch.errors import UserError
from yolobatch.workspace.layout import Workspace


def build_version(out, *sources, holdout=False, shards=1, tone_map=None, **options):
    workspace, options = Workspace(str(out), "exp", holdout), SplitOptions(data=list(map(str, sources)), **options)
    build_index(options, workspace, tone_map=tone_map)
    for shard in range(shards):
        convert_shard(options, workspace, shard, shards)
    with scan_dataset_in_background(options, workspace) as dataset_scan:
        return write_version(split_dataset(options, workspace, shards), options, workspace, lambda _: "", dataset_scan)[
            0
        ]


def prepare_in_process(directory, files, data="", **options):
    build_version(directory / "out", write_files(directory / "source", files) / data, **options)
    return PreparedDataset(directory / "out/dataset")


def get_prepare_error(directory, files, **options):
    with pytest.raises(UserError) as error_info:
        prepare_in_process(directory, files, **options)
    return str(error_info.value)


def get_split_assignments(dataset):
    return {record.name.partition(".")[0]: record.split for record in dataset.load_manifest().image_records}


def list_labelled_images(dataset):
    """Return each image's name, digest and instances, which do not depend on previous versions."""
    manifest = dataset.load_manifest()
    return [
        (
            record.name,
            record.digest,
            [
                (manifest.classes[instance.class_id], *instance.xyxy, instance.ignore_flag)
                for instance in record.instances
            ],
        )
        for record in manifest.image_records
    ]
