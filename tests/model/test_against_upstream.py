"""The head, loss and model YAML, compared with upstream YOLOv5."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.classic import call_with_upstream
from tests.harness import get_shared_path
from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.config.options import STANDARD_MODELS
from yolobatch.imaging.decoding import decode_rgb
from yolobatch.imaging.input_images import letterbox_image
from yolobatch.inference.backends.torch_backend import rank_candidates, to_input_tensor
from yolobatch.inference.nms import apply_nms
from yolobatch.inference.thresholds import Thresholds
from yolobatch.models.detector import Detector
from yolobatch.models.losses.anchor_based import AnchorLoss
from yolobatch.models.spec import load_builtin_spec
from yolobatch.models.weights.files import parse_weights

pytestmark = pytest.mark.slow

HEIGHT, WIDTH = 256, 320
CUSTOM_HYPERPARAMETERS = {"fl_gamma": 1.5, "label_smoothing": 0.1, "cls_pw": 0.6, "obj_pw": 1.4, "anchor_t": 2.9}
CUSTOM_ANCHORS = np.arange(1, 25).reshape(3, 4, 2) * 7.5


def read_bus_image():
    import ultralytics

    return (Path(ultralytics.__file__).parent / "assets/bus.jpg").read_bytes()


def build_inputs():
    """Return two images, and test cases of hyperparameters with normalised targets."""
    pixels = decode_rgb(read_bus_image(), 640)
    images = to_input_tensor(np.stack([pixels[200:456, 20:340], pixels[260:516, 150:470]]), torch.device("cpu")).numpy()
    rng = np.random.default_rng(0)

    def generate_targets(count):
        size = np.exp(rng.uniform(np.log(0.01), np.log(0.9), (count, 2)))
        return np.column_stack(
            [rng.integers(2, size=count), rng.integers(80, size=count), rng.random((count, 2)), size]
        )

    on_edges = np.array(
        [[0, 3, 0.5, 0.5, 0.1, 0.125], [1, 5, 0.0625, 0.078125, 0.05, 0.1], [1, 7, 0.999, 0.001, 0.1, 0.1]]
    )
    cases = [
        ({}, generate_targets(0)),
        ({}, generate_targets(1)),
        ({}, generate_targets(300)),
        ({}, on_edges),
        (CUSTOM_HYPERPARAMETERS, generate_targets(40)),
    ]
    return images, [(Hyperparameters(**hyp).model_dump(), rows.astype(np.float32)) for hyp, rows in cases]


def postprocess_output(decoded, thresholds):
    (candidates,) = rank_candidates(decoded, torch.zeros(len(decoded), dtype=torch.long), 1, thresholds)
    return np.column_stack(apply_nms(candidates, thresholds)[0])


def compute_upstream_outputs(weights, images, cases, model_yaml):
    import yolov5
    from yolov5.models.yolo import Model
    from yolov5.utils.general import non_max_suppression
    from yolov5.utils.loss import ComputeLoss

    model = torch.load(weights)["model"].float().eval()
    decoded, logits = model(torch.from_numpy(images))
    losses = []
    for hyp, targets in cases:
        model.hyp = hyp | {"obj": hyp["obj"] * (WIDTH / 640) ** 2}  # as upstream's train.py scales it
        loss = ComputeLoss(model)
        loss.sort_obj_iou = True
        losses.append(loss(logits, torch.from_numpy(targets))[1].numpy())
    Path("model.yaml").write_text(model_yaml)
    head = Model("model.yaml").model[-1]
    directory = Path(yolov5.__file__).parent / "models"
    return {
        "decoded": decoded.numpy(),
        "logits": [level.numpy() for level in logits],
        "losses": losses,
        "detections": [rows.numpy() for rows in non_max_suppression(decoded, 0.001, 0.45, multi_label=True)],
        "from_our_yaml": (head.nc, (head.anchors * head.stride.view(-1, 1, 1)).numpy()),
        "shapes": {
            name: {key: tuple(value.shape) for key, value in Model(directory / f"{name}.yaml").state_dict().items()}
            for name in STANDARD_MODELS
        },
    }


@pytest.fixture(scope="module")
def pretrained():
    return (
        Detector.from_weights(parse_weights(get_shared_path("weights/yolov5n.pt").read_bytes(), ""))
        .eval()
        .requires_grad_(False)
    )


@pytest.fixture(scope="module")
def classic(pretrained):
    model_yaml = pretrained.spec.replace_head(5, CUSTOM_ANCHORS).to_yaml()
    return call_with_upstream(
        compute_upstream_outputs, get_shared_path("weights/yolov5n.pt"), *build_inputs(), model_yaml
    )


def test_head_outputs_match_upstream(pretrained, classic):
    logits = pretrained(torch.from_numpy(build_inputs()[0]))
    for actual, expected in zip(logits, classic["logits"], strict=True):
        np.testing.assert_allclose(actual.unflatten(1, (3, 85)).permute(0, 1, 3, 4, 2), expected, atol=1e-4, rtol=0)
    np.testing.assert_allclose(pretrained.head.decode(logits), classic["decoded"], atol=1e-4, rtol=1e-5)


def test_the_three_loss_components_match_upstream(pretrained, classic):
    images, cases = build_inputs()
    logits = pretrained(torch.from_numpy(images))
    for (hyp, targets), expected in zip(cases, classic["losses"], strict=True):
        in_pixels = torch.from_numpy(targets) * torch.tensor([1, 1, WIDTH, HEIGHT, WIDTH, HEIGHT])
        actual = AnchorLoss(pretrained.head, Hyperparameters(**hyp), WIDTH)(logits, in_pixels)
        np.testing.assert_allclose(actual, expected, atol=1e-6, rtol=1e-4)


def test_nms_matches_upstream(classic):
    for decoded, expected in zip(classic["decoded"], classic["detections"], strict=True):
        assert len(expected) > 50
        np.testing.assert_allclose(postprocess_output(torch.from_numpy(decoded), Thresholds()), expected, atol=1e-3)


def test_upstream_builds_the_generated_model_yaml(classic):
    class_count, anchors = classic["from_our_yaml"]
    assert class_count == 5
    np.testing.assert_allclose(anchors, CUSTOM_ANCHORS)


@pytest.mark.parametrize("name", STANDARD_MODELS)
def test_every_model_size_has_the_upstream_tensor_shapes(classic, name):
    actual = {
        key: tuple(value.shape) for key, value in Detector(load_builtin_spec(name), [""] * 80).state_dict().items()
    }
    assert actual | {"model.24.anchors": (3, 3, 2)} == classic["shapes"][name]


def test_pretrained_model_detects_the_bus_and_the_people(pretrained):
    image = to_input_tensor(letterbox_image(decode_rgb(read_bus_image(), 640), 640, 480)[0][None], torch.device("cpu"))
    detections = postprocess_output(pretrained.head.decode(pretrained.to_fused()(image))[0], Thresholds(0.25, 0.45))
    names = [pretrained.classes[int(class_id)] for class_id in detections[:, 5]]
    assert names.count("bus") == 1
    assert names.count("person") >= 3
    x0, y0, x1, y1 = detections[names.index("bus"), :4]
    assert x0 < 40 and x1 > 450 and 110 < y0 < 160 and 420 < y1 < 480
