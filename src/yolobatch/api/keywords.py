"""The keywords of each function. Written by `python -m tests.options_page`, from config/options.py."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from yolobatch.runtime.console import Progress

PathText = str | os.PathLike[str]


class _Keywords(TypedDict, total=False):
    config: PathText | None
    cores: int | None
    image: PathText | None
    name: str
    out: PathText
    progress: Callable[[Progress], object] | None
    storage_options: Mapping[str, Mapping[str, Any]]


class PrepareKeywords(_Keywords, total=False):
    annotations: PathText | None
    classes: Sequence[str]
    data: PathText | Sequence[PathText]
    encoding: str | None
    format: Literal["auto", "voc", "coco", "cvat", "labelme", "labelstudio", "csv", "yolo"]
    group_by: str | None
    images: PathText | None
    keep_difficult: bool
    keep_unlabelled: bool
    max_bad_fraction: float
    memory_mb: int | None
    one_based: bool
    rename: Mapping[str, str]
    resplit: bool
    shards: int | None
    split_seed: int
    test_fraction: float
    val_fraction: float
    workers: int | None


class TrainKeywords(PrepareKeywords, total=False):
    anchor_count: int | None
    anchor_generations: int
    anchor_threshold: float
    anchors: PathText
    batch_size: int | None
    cache_images: Literal["auto", "ram", "disk", "none"]
    cfg: PathText | None
    close_mosaic: int | None
    compile: bool
    cuda_graphs: bool
    device: str | int
    epochs: int
    freeze: int | Sequence[int]
    gpus: int | None
    hyp: PathText | None
    img_size: int
    method: Literal["ratio", "iou"]
    multi_scale: bool
    nosave: bool
    notest: bool
    optimizer: Literal["auto", "sgd", "adam", "adamw"]
    overwrite: bool
    patience: int
    precision: Literal["auto", "bf16", "fp16", "fp32"]
    rank_timeout: int
    recipe: Literal["auto", "classic"]
    rect: bool
    resume: bool | PathText
    seed: int
    single_cls: bool
    tile: Literal["auto", "on", "off"]
    tile_scale: float | None
    tile_size: int | None
    weights: PathText


class RunKeywords(TrainKeywords, total=False):
    dynamic: bool
    formats: Sequence[str]
    int8: bool
    max_det: int | None
    min_precision: float | None
    min_recall: float | None
    nms: bool
    split: Literal["train", "val", "test", "all"] | None


class EvaluateKeywords(PrepareKeywords, total=False):
    device: str | int
    img_size: int
    max_det: int | None
    min_precision: float | None
    min_recall: float | None
    precision: Literal["auto", "bf16", "fp16", "fp32"]
    single_cls: bool
    split: Literal["train", "val", "test", "all"] | None
    tile: Literal["auto", "on", "off"]
    tile_scale: float | None
    tile_size: int | None
    weights: PathText


class ExportKeywords(_Keywords, total=False):
    dynamic: bool
    formats: Sequence[str]
    img_size: int
    int8: bool
    nms: bool
    weights: PathText


class PredictKeywords(_Keywords, total=False):
    conf: float | Mapping[str, float] | PathText
    device: str | int
    img_size: int
    iou: float
    label_format: Literal["yolo", "voc", "coco", "labelme", "cvat"] | None
    max_det: int | None
    memory_mb: int | None
    multi_label: bool
    only_classes: Sequence[str]
    pick: int | None
    pictures: bool
    precision: Literal["auto", "bf16", "fp16", "fp32"]
    save_conf: bool
    shards: int | None
    source: PathText
    tile: Literal["auto", "on", "off"]
    tile_scale: float | None
    tile_size: int | None
    weights: PathText
