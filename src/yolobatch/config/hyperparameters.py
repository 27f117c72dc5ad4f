"""The keys of upstream YOLOv5's hyperparameter files, with the values of its `scratch-low` as defaults."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat

from yolobatch.config.yaml_file import parse_yaml, validate_model
from yolobatch.errors import UserError

ANCHOR_FREE_BOX_WEIGHT_SCALE = 150  # a `box` of 0.05 in upstream YOLOv5's files is 7.5 in the anchor-free loss

Fraction = Annotated[float, Field(ge=0, le=1)]


class Hyperparameters(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    lr0: PositiveFloat = 0.01
    lrf: Fraction = 0.01  # the final learning rate, as a fraction of lr0
    momentum: float = Field(default=0.937, gt=0, lt=1)  # Adam's beta1
    weight_decay: NonNegativeFloat = 5e-4  # for an effective batch size of 64
    warmup_epochs: NonNegativeFloat = 3.0
    warmup_momentum: float = Field(default=0.8, gt=0, lt=1)
    warmup_bias_lr: NonNegativeFloat = 0.1

    box: NonNegativeFloat = 0.05
    cls: NonNegativeFloat = 0.5
    cls_pw: PositiveFloat = 1.0
    obj: NonNegativeFloat = 1.0
    obj_pw: PositiveFloat = 1.0
    dfl: NonNegativeFloat = 1.5  # anchor-free models only
    anchor_t: float = Field(default=4.0, gt=1)
    fl_gamma: NonNegativeFloat = 0.0
    label_smoothing: Fraction = 0.0

    hsv_h: Fraction = 0.015
    hsv_s: Fraction = 0.7
    hsv_v: Fraction = 0.4
    degrees: float = Field(default=0.0, ge=0, le=180)
    translate: Fraction = 0.1
    scale: float = Field(default=0.5, ge=0, lt=1)
    shear: float = Field(default=0.0, ge=0, le=45)
    perspective: float = Field(default=0.0, ge=0, le=0.001)
    flipud: Fraction = 0.0
    fliplr: Fraction = 0.5
    mosaic: Fraction = 1.0
    mixup: Fraction = 0.0

    # Not in upstream YOLOv5's files. The default recipe sets them.
    muon_lr: float = Field(default=0.0, ge=0, le=0.5)  # update norm relative to weight norm; 0 is plain SGD
    frozen_share: Fraction = 0.0  # fraction of the epochs in which the first layers are frozen
    close_mosaic_share: Fraction = 0.0  # final fraction of the epochs, with mosaic disabled
    class_balance: Fraction = 0.0  # an image's sampling weight is its rarest class's inverse frequency to this power

    # Accepted for compatibility with upstream YOLOv5's files. With box labels, they have no effect upstream either.
    iou_t: float = 0.2
    copy_paste: Fraction = 0.0
    anchors: NonNegativeFloat | None = None  # per detection level


def parse_hyperparameters(data: bytes, where: str) -> Hyperparameters:
    values = parse_yaml(data, where)
    if not values:
        raise UserError(f"{where} sets no hyperparameter. Add lines such as `lr0: 0.01`, or leave out --hyp.")
    if "giou" in values:  # the name of `box` before v3.1
        values["box"] = values.pop("giou")
    return validate_model(Hyperparameters, values, where)
