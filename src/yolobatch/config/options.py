"""The option classes. Each step receives only its own class, whose values determine the step's fingerprint.

A class that declares options is also an argument group in `--help`, titled with the first line of its docstring.
"""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, model_validator
from pydantic.fields import FieldInfo

from yolobatch.config.export_formats import EXPORT_FORMATS, validate_formats
from yolobatch.config.fields import (
    Names,
    Text,
    ensure_list,
    normalize_device,
    normalize_encoding,
    parse_confidences,
    parse_gpu_indices,
    parse_on_off,
    parse_single_size,
    parse_yaml_mapping,
    split_commas,
    split_numbers,
    split_pairs,
    to_lower_case,
    validate_regex,
    validate_run_name,
)

STANDARD_MODELS = ("yolov5n", "yolov5s", "yolov5m", "yolov5l", "yolov5x")
# Ultralytics' anchor-free models: the architecture YAML and the scale of each.
ULTRALYTICS_MODELS = {
    name.format(scale): (file, scale)
    for name, file in (
        ("yolov5{}u", "v5/yolov5"),
        ("yolov8{}", "v8/yolov8"),
        ("yolo11{}", "11/yolo11"),
        ("yolo26{}", "26/yolo26"),
    )
    for scale in "nsmlx"
}
MODELS = (*STANDARD_MODELS, *ULTRALYTICS_MODELS)
DEFAULT_CONF, DEFAULT_IOU = 0.25, 0.45


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def from_options(cls, options: "Options") -> Self:
        """Return this class's subset of the validated `options`, without validating it again."""
        values = {name: getattr(options, name) for name in cls.model_fields}
        return cls.model_construct(options.model_fields_set & values.keys(), **values)


# Options that never affect a result


class WorkspaceOptions(Options):
    """Where"""

    out: str = Field(min_length=1, description="output directory or URL for the dataset and the runs")
    name: Annotated[str, AfterValidator(validate_run_name)] = Field(
        "exp", description="run name: its directory under OUT/runs"
    )
    holdout: bool = Field(False, description="(internal) prepare --data separately from OUT/dataset")
    storage_options: Annotated[dict[str, dict[str, Any]], BeforeValidator(parse_yaml_mapping)] = Field(
        {}, exclude=True, repr=False, description="fsspec storage options by protocol: {s3: {endpoint_url: ...}}"
    )


class Launch(Options):
    """Local or cluster execution"""

    cluster: str | None = Field(None, description="submit to SLURM with this profile file, or `default`")
    image: str | None = Field(None, description="run jobs in this container image: a reference, a SIF, or `none`")
    wait: bool = Field(False, description="follow the submitted jobs and exit with their status")
    dry_run: bool = Field(False, description="print the plan and change nothing")
    shards: int | None = Field(None, ge=1, le=1000, description="number of tasks in the convert and pack job arrays")


class Overwrite(Options):
    """Replacing a run"""

    overwrite: bool = Field(False, description="replace a run that was trained with different options or data")


class Pins(Options):
    """Pinned inputs"""

    pinned: dict[str, str] = Field({}, description="(internal) the fingerprints of the dataset and of the model")


class CpuResources(Options):
    """Cores and memory"""

    workers: int | None = Field(None, ge=0, description="image loading threads or processes (default: by core count)")
    cores: int | None = Field(None, ge=1, description="CPU cores to use (default: all allocated cores)")
    memory_mb: int | None = Field(None, ge=1, description="memory limit in MB (default: the job's limit)")


class Precision(Options):
    """Precision

    It is part of the fingerprint of metrics and predictions. Training may resume at a different precision.
    """

    precision: Literal["auto", "bf16", "fp16", "fp32"] = Field(
        "auto", description="bf16, fp16 or fp32; auto is 16-bit where the hardware supports it"
    )


class DeviceResources(CpuResources, Precision):
    """Devices"""

    device: Annotated[str, AfterValidator(normalize_device)] = Field(
        "auto", description="auto, cpu, cuda, or indices of visible GPUs: 0,1"
    )
    gpus: int | None = Field(None, ge=1, description="number of GPUs to train on; with --device cpu, CPU processes")

    @model_validator(mode="after")
    def _validate_gpu_count(self) -> Self:
        if self.gpu_indices and self.gpus not in (None, len(self.gpu_indices)):
            raise ValueError(f"--device {self.device} and --gpus {self.gpus} disagree; give one of them")
        return self

    @property
    def gpu_indices(self) -> list[int]:
        return parse_gpu_indices(self.device)

    @property
    def ranks(self) -> int:
        """The number of training processes (the world size)."""
        return self.gpus or len(self.gpu_indices) or 1


class Resources(DeviceResources):
    """Training resources"""

    cache_images: Literal["auto", "ram", "disk", "none"] = Field("auto", description="where decoded images are cached")
    rank_timeout: int = Field(300, ge=1, description="seconds until an unresponsive training process counts as hung")
    cuda_graphs: bool = Field(True, description="on a GPU, capture the network in CUDA graphs and replay them")
    compile: bool = Field(False, description="train with torch.compile; compilation takes minutes")


class JobContext(Options):
    """Job context, set by the launcher"""

    on_cluster: bool = Field(False, description="(internal) OUT may be on a shared file system")
    nodes: int = Field(1, ge=1, description="(internal) number of nodes that the ranks run on")
    node_index: int = Field(0, ge=0, description="(internal) index of this node")
    rendezvous: str | None = Field(None, description="(internal) HOST:PORT on the main node")
    stop_file: str | None = Field(None, description="(internal) training checkpoints and stops once this file exists")
    queue_seconds: float = Field(0, ge=0, description="(internal) seconds that the job waited in the queue")
    select: bool = Field(False, description="(internal) only select the next trials or folds")
    children: list[int] = Field([], description="(internal) trials or folds to run or, with --select, that ended")


# Options of the steps


class SourceOptions(Options):
    """Labelled images"""

    data: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(ensure_list)] = Field(
        [], description="labelled images: a directory, an archive, a data.yaml, or a URL of one; repeatable"
    )
    format: Literal["auto", "voc", "coco", "cvat", "labelme", "labelstudio", "csv", "yolo"] = Field(
        "auto", description="annotation format"
    )
    images: str | None = Field(None, description="use only the images in this directory of the source")
    annotations: str | None = Field(None, description="use only this annotation directory or file of the source")
    encoding: Annotated[str, AfterValidator(normalize_encoding)] | None = Field(
        None, description="encoding of annotation files that are not UTF-8 and do not declare one"
    )
    one_based: bool = Field(False, description="pixel coordinates start at 1, as in the original PASCAL VOC")
    keep_unlabelled: bool = Field(False, description="train on images without annotations, as background images")


class SamplingOptions(Options):
    """Sampling of splits and folds"""

    split_seed: int = Field(0, ge=0, description="random seed of the split and of the folds")
    group_by: Annotated[str, AfterValidator(validate_regex)] | None = Field(
        None, description="regular expression; images whose paths give the same match share a split and a fold"
    )


class SplitOptions(SamplingOptions, SourceOptions):
    """Classes and splits"""

    keep_difficult: bool = Field(False, description="train on boxes marked difficult")
    classes: Names = Field([], description="classes to keep, in id order: a,b")
    rename: Annotated[dict[Text, Text], BeforeValidator(split_pairs)] = Field(
        {}, description="rename or merge classes, before --classes: old=new,other=new"
    )
    val_fraction: float = Field(0.1, gt=0, lt=1, description="fraction of images for validation")
    test_fraction: float = Field(0.0, ge=0, lt=1, description="fraction of images for testing")
    resplit: bool = Field(False, description="ignore the source's predefined split")
    max_bad_fraction: float = Field(0.2, ge=0, le=1, description="fail if a larger fraction of images is invalid")

    @model_validator(mode="after")
    def _validate_fractions(self) -> Self:
        if self.val_fraction + self.test_fraction >= 1:
            raise ValueError("--val-fraction and --test-fraction leave nothing to train on; lower one")
        return self


class PackOptions(Options):
    """Image size"""

    img_size: Annotated[
        int, BeforeValidator(parse_single_size), AfterValidator(lambda size: math.ceil(size / 32) * 32)
    ] = Field(640, ge=33, le=4096, description="longer image side in pixels, rounded up to a multiple of 32")


class TileOptions(PackOptions):
    """Tiling of large images"""

    tile: Annotated[Literal["auto", "on", "off"], BeforeValidator(parse_on_off)] = Field(
        "auto", description="tile large images: on, off, or auto (from the box sizes and the weights)"
    )
    tile_scale: float | None = Field(
        None, ge=0.01, le=4, description="image scale for tiling; 1 is native resolution (default: from the box sizes)"
    )
    tile_size: Annotated[int, AfterValidator(lambda size: math.ceil(size / 32) * 32)] | None = Field(
        None, ge=64, le=4096, description="training tile size in pixels (default: half of --img-size, at least 256)"
    )

    @model_validator(mode="after")
    def _validate_tile_options(self) -> Self:
        if self.tile == "off" and (self.tile_scale or self.tile_size):
            raise ValueError("--tile-scale and --tile-size would have no effect with --tile off; leave out one")
        return self

    @property
    def is_tiling_requested(self) -> bool:
        return self.tile == "on" or bool(self.tile_scale or self.tile_size)


class WeightsOptions(TileOptions):
    """Weights"""

    weights: str = Field(
        "yolov5s.pt", description="a file, a run directory or an official name; '' trains from scratch"
    )
    staged: dict[str, str] = Field({}, description="(internal) for each file option, its staged copy in OUT")


class ClassOptions(Options):
    """Classes of the model"""

    single_cls: bool = Field(False, description="treat all classes as one")


class AnchorOptions(WeightsOptions, ClassOptions):
    """Model and anchors"""

    cfg: str | None = Field(
        None, description="architecture: a name such as yolov5m or yolo11n, or a model YAML (default: from the weights)"
    )
    anchors: str = Field("auto", min_length=1, description="auto, fitted, default, or a file of anchors")
    method: Literal["ratio", "iou"] = Field("ratio", description="anchor fitting method")
    anchor_count: int | None = Field(None, ge=1, le=60, description="total number of anchors (default: the model's)")
    anchor_threshold: float = Field(4.0, gt=1, description="largest size ratio at which a box matches an anchor")
    anchor_generations: int = Field(10, ge=0, le=10_000, description="generations of anchor evolution")


class TrainOptions(AnchorOptions):
    """Training"""

    epochs: int = Field(100, ge=1, description="number of training epochs")
    batch_size: int | None = Field(
        None, ge=1, description="total batch size over all GPUs (default: 16 per GPU, if the run is long enough)"
    )
    recipe: Literal["auto", "classic"] = Field(
        "auto", description="auto adapts to the dataset size; classic is upstream YOLOv5's recipe"
    )
    hyp: str | None = Field(None, description="hyperparameter YAML file in upstream YOLOv5's format")
    optimizer: Annotated[Literal["auto", "sgd", "adam", "adamw"], BeforeValidator(to_lower_case)] = Field(
        "auto", description="sgd, adam or adamw; auto is Muon, or SGD in the classic recipe"
    )
    freeze: Annotated[list[NonNegativeInt], BeforeValidator(split_numbers)] = Field(
        [], description="layers to freeze: one number N for the first N, or a list of indices"
    )
    patience: int = Field(100, ge=0, description="early stopping: epochs without improvement; 0 disables it")
    rect: bool = Field(False, description="rectangular training: batch images by aspect ratio; disables mosaic")
    close_mosaic: int | None = Field(None, ge=0, description="final epochs without mosaic (default: from the recipe)")
    multi_scale: bool = Field(False, description="multi-scale training: vary the image size per step, 0.5 to 1.5 times")
    notest: bool = Field(False, description="validate after the last epoch only")
    nosave: bool = Field(False, description="write weights after the last epoch only; checkpoints are still saved")
    seed: int = Field(0, ge=0, lt=2**63, description="random seed of training; it does not affect the split")
    chosen_batch_size: int | None = Field(None, ge=1, description="(internal) the resolved default total batch size")
    chosen_hyp: dict[str, float] = Field({}, description="(internal) the hyperparameters resolved by the recipe")
    cutoff: tuple[int, float] | None = Field(None, description="(internal) prune at this epoch if below this fitness")


class MaxDetectionsOptions(Options):
    """Detection limit"""

    max_det: int | None = Field(
        None, ge=1, description="maximum detections per image (default: no limit above confidence 0.25)"
    )


class EvaluateOptions(MaxDetectionsOptions, TileOptions, ClassOptions, Precision):
    """Evaluation"""

    split: Literal["train", "val", "test", "all"] | None = Field(
        None, description="the split to evaluate (default: val, or all of a --data without a predefined split)"
    )
    min_recall: float | None = Field(
        None, gt=0, le=1, description="choose per-class confidence thresholds for this recall"
    )
    min_precision: float | None = Field(
        None, gt=0, le=1, description="choose per-class confidence thresholds for this precision"
    )

    @model_validator(mode="after")
    def _validate_threshold_target(self) -> Self:
        if self.min_recall and self.min_precision:
            raise ValueError("--min-recall and --min-precision each choose the thresholds; give one of them")
        return self


class ExportOptions(PackOptions):
    """Export"""

    formats: Annotated[list[str], BeforeValidator(split_commas), AfterValidator(validate_formats)] = Field(
        ["onnx"], min_length=1, description=f"export formats: {','.join(EXPORT_FORMATS)}"
    )
    dynamic: bool = Field(False, description="dynamic batch size, height and width for ONNX, OpenVINO and pt2")
    int8: bool = Field(False, description="add INT8 models for ONNX and OpenVINO, calibrated on training images")
    nms: bool = Field(False, description="add an end-to-end ONNX model, from image pixels to boxes after NMS")

    @model_validator(mode="after")
    def _validate_variants(self) -> Self:
        if self.int8 and not {"onnx", "openvino"} & set(self.formats):
            raise ValueError("--int8 is for ONNX and OpenVINO; add onnx or openvino to --formats")
        if self.nms and "onnx" not in self.formats:
            raise ValueError("--nms adds an ONNX model; add onnx to --formats")
        return self


class DetectionOptions(MaxDetectionsOptions):
    """Confidence threshold and NMS"""

    conf: Annotated[float | dict[str, float] | str, BeforeValidator(parse_confidences)] = Field(
        DEFAULT_CONF, description="confidence threshold: a number, cat=0.3,dog=0.5, or a metrics.json"
    )
    iou: float = Field(DEFAULT_IOU, ge=0, le=1, description="IoU threshold of non-maximum suppression (NMS)")
    multi_label: bool = Field(False, description="report a box for every class above --conf, not only the top class")


class LabelOptions(Options):
    """Export for labelling"""

    label_format: (
        Annotated[Literal["yolo", "voc", "coco", "labelme", "cvat"], BeforeValidator(to_lower_case)] | None
    ) = Field(None, description="export images with their labels as yolo, voc, coco, labelme or cvat")


class PredictOptions(LabelOptions, DetectionOptions, TileOptions, Precision):
    """Prediction"""

    source: str = Field("", description="input: an image, a video, a directory of them, or a URL of one")
    pictures: bool = Field(True, description="write each image and video with its boxes drawn")
    save_conf: bool = Field(False, description="append the confidence to each line of the YOLO label files")
    only_classes: Names = Field(
        [], description="keep only these classes, by name or id; `predict` also accepts --classes"
    )
    pick: int | None = Field(
        None,
        ge=1,
        le=100_000,
        description="active learning: export this many of the most informative images for labelling",
    )

    @model_validator(mode="after")
    def _validate_save_conf(self) -> Self:
        if self.save_conf and self.label_format:
            raise ValueError("--label-format has no field for --save-conf; detections.json holds the scores")
        return self

    @property
    def prelabels_directory(self) -> str | None:
        """The directory of images exported for labelling, relative to the prediction directory."""
        return "picked" if self.pick else "prelabelled" if self.label_format else None


class ReviewOptions(LabelOptions, TileOptions, ClassOptions, Precision):
    """Review"""

    top: int = Field(300, ge=1, le=5000, description="number of label issues to show and to export for labelling")


class SearchOptions(TrainOptions):
    """Hyperparameter search"""

    generations: int = Field(10, ge=1, le=1000, description="number of search generations")
    population: int = Field(8, ge=2, le=1000, description="trials per generation")
    bounds: Annotated[dict[str, tuple[float, float]], BeforeValidator(parse_yaml_mapping)] = Field(
        {}, description="ranges to search: {lr0: [0.001, 0.02]}"
    )
    frozen: Names = Field([], description="hyperparameters to exclude from the search: degrees,shear")
    stop_early: bool = Field(True, description="prune underperforming trials after a third of their epochs")


class CrossvalOptions(TrainOptions, SamplingOptions):
    """Cross-validation"""

    folds: int = Field(5, ge=2, le=100, description="number of cross-validation folds")


class Config(
    JobContext,
    CrossvalOptions,
    SearchOptions,
    ReviewOptions,
    PredictOptions,
    ExportOptions,
    EvaluateOptions,
    SplitOptions,
    Resources,
    Pins,
    Overwrite,
    Launch,
    WorkspaceOptions,
):
    """All options, as in a config file. Only the command-line layer uses this class."""

    @model_validator(mode="after")
    def _validate_batch_size(self) -> Self:
        if self.batch_size and self.batch_size < self.ranks:
            raise ValueError(f"--batch-size {self.batch_size} is shared by all {self.ranks} GPUs; raise it")
        return self


def list_public_options(options_class: type[Options] = Config) -> dict[str, FieldInfo]:
    return {
        name: field
        for name, field in options_class.model_fields.items()
        if "(internal)" not in (field.description or "")
    }


def get_option_default(name: str) -> Any:
    return Config.model_fields[name].default


def get_option_group(name: str) -> str:
    """Return the `--help` title of the class that declares the option `name`."""
    declaring_class = next(base for base in reversed(Config.__mro__) if name in getattr(base, "model_fields", {}))
    return (declaring_class.__doc__ or "").splitlines()[0]


# The default values of previous releases. A stored run with such a value keeps it.
LEGACY_DEFAULTS: dict[str, tuple[Any, ...]] = {"batch_size": (16,), "optimizer": ("sgd",), "close_mosaic": (0,)}

# Short aliases, accepted by a command that has no other option of that name.
SHORT_NAMES = {"only_classes": "classes"}

# Alternative spellings, from the upstream YOLOv5 scripts.
ALIASES = {
    "img": "img_size",
    "imgsz": "img_size",
    "batch": "batch_size",
    "noval": "notest",
    "cache": "cache_images",
    "bucket": "out",
    "conf_thres": "conf",
    "iou_thres": "iou",
}
