"""The default recipe: Muon, the data-dependent hyperparameters, and the report's trend summary."""

import numpy as np
import pytest
import torch
import yaml

from tests.benchmarks.glyphs import write_glyph_dataset
from tests.harness import TINY, get_shared_path, hash_files, yolobatch
from tests.training.steps import build_trainer_and_loader, train_steps
from tests.training.test_training import stop_at_step
from yolobatch.config.options import TrainOptions
from yolobatch.data.store.catalog import find_latest_dataset
from yolobatch.models.spec import load_builtin_spec
from yolobatch.report.trend import describe_trend
from yolobatch.training.data.flip_detection import is_flip_sensitive
from yolobatch.training.data.sampling import compute_image_weights, sample_weighted_order
from yolobatch.training.defaults import compute_default_hyp
from yolobatch.training.distributed import RankContext
from yolobatch.training.optim.muon import Muon
from yolobatch.workspace.layout import Workspace

SINGLE_RANK = RankContext(0, 1, torch.device("cpu"))


def test_muon_updates_each_weight_along_the_polar_factor_of_its_momentum():
    torch.manual_seed(0)
    shapes = [(16, 48), (16, 48), (40, 8)]
    flat_buffers = weights, gradients, momentum = torch.randn(
        3, sum(rows * columns for rows, columns in shapes)
    ).unbind()

    def split_matrices(flat):
        return [part.view(shape) for part, shape in zip(flat.split([r * c for r, c in shapes]), shapes, strict=True)]

    before = split_matrices(weights.clone())
    Muon(split_matrices(weights), flat_buffers, torch.float32).step(torch.tensor(0.01), torch.tensor(0.9))
    for old, new, direction in zip(
        before, split_matrices(weights), split_matrices(gradients + 0.9 * momentum), strict=True
    ):
        left, _, right = torch.linalg.svd(direction, full_matrices=False)
        assert torch.cosine_similarity((old - new).flatten(), (left @ right).flatten(), 0) > 0.96
        assert float((new - old).norm() / old.norm()) == pytest.approx(0.01, rel=0.02)
        assert float(new.norm()) == pytest.approx(float(old.norm()), rel=1e-5)


@pytest.mark.parametrize("model", ["yolov5n", "yolo11n"])
def test_early_layers_are_frozen_and_then_trained(model):
    trainer, batches = build_trainer_and_loader(model, SINGLE_RANK, {"frozen_share": 0.5}, epochs=2)
    stream, (first, later) = (
        batches.iterate_batches(0, 1),
        (trainer.detector.model[index].conv.weight for index in (0, 5)),
    )
    for epoch in range(2):
        before = first.clone(), later.clone()
        trainer.start_epoch(epoch)
        train_steps(trainer, stream, range(2))
        assert (first.equal(before[0]), later.equal(before[1])) == (epoch == 0, False)


def test_a_step_that_overflows_float16_leaves_the_weights_finite():
    trainer, batches = build_trainer_and_loader("yolov5n", SINGLE_RANK, precision="fp16")
    trainer.forward_backward_step(*next(batches.iterate_batches(0, 1)))
    trainer.optimizer.flat_buffer[0] = torch.inf
    trainer.optimizer_step(0)
    assert trainer.has_finite_weights() and trainer.optimizer.scaler.get_scale() < 2**10


def test_defaults_depend_on_the_run_and_user_values_override_them():
    def compute_defaults(user_hyp=None, samples=200, **options):
        return compute_default_hyp(TrainOptions(**options), user_hyp or {}, samples, load_builtin_spec("yolov5n"))

    short, long = compute_defaults(epochs=10), compute_defaults(samples=20_000, epochs=100)
    assert short["scale"] < long["scale"] == 0.5 and short["muon_lr"] > 5 * long["muon_lr"]
    assert (
        compute_defaults(weights="", epochs=10)["frozen_share"]
        == compute_defaults(freeze=[2], epochs=10)["frozen_share"]
        == long["frozen_share"]
        == 0
        < short["frozen_share"]
    )
    assert compute_defaults(samples=100_000, epochs=5)["frozen_share"] == 0 and long["obj"] < short["obj"]
    low_lr_hyp = compute_defaults({"lr0": 0.001, "cls": 0.3}, epochs=10)
    assert not low_lr_hyp.keys() & {"lr0", "momentum", "cls"} and low_lr_hyp["muon_lr"] == pytest.approx(
        short["muon_lr"] / 10
    )


@pytest.mark.parametrize(("options", "share"), [({"epochs": 60}, 0.4), ({"epochs": 15}, 1), ({"weights": ""}, 1)])
def test_long_single_class_fine_tuning_lowers_the_muon_learning_rate(options, share):
    specs = (load_builtin_spec("yolov5n").model_copy(update={"nc": class_count}) for class_count in (1, 2))
    single_class_lr, two_class_lr = (
        compute_default_hyp(TrainOptions(**options), {}, 130, spec)["muon_lr"] for spec in specs
    )
    assert single_class_lr == pytest.approx(share * two_class_lr, rel=0.01)


def test_rare_classes_are_oversampled():
    class_ids = [np.array([0])] * 90 + [np.array([0, 1])] * 10 + [np.empty(0, int)]
    weights = compute_image_weights(class_ids, 0.5)
    assert weights[[0, 95, 100]] == pytest.approx([1, 10**0.5, 1])
    counts = np.array(
        [np.bincount(sample_weighted_order(weights, np.random.default_rng(seed)), minlength=101) for seed in range(300)]
    )
    expected = 101 * weights / weights.sum()
    assert (np.abs(counts - expected) < 1).all() and counts.mean(0) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("name", ["mirrored", "plain", "aquarium", "chess"])
def test_horizontal_flip_is_disabled_only_for_flip_sensitive_classes(name, tmp_path):
    generated = name in ("mirrored", "plain")
    source = (
        write_glyph_dataset(tmp_path / "source", name, 4, 30, 4, seed=1)
        if generated
        else get_shared_path(f"data/{name}")
    )
    yolobatch("prepare", "--data", source, "--out", tmp_path / "out", "--resplit").assert_succeeded()
    dataset = find_latest_dataset(Workspace(str(tmp_path / "out"), "exp"))
    assert is_flip_sensitive(dataset, dataset.load_manifest().select_split("train")) == generated


@pytest.mark.slow
def test_config_yaml_records_resolved_hyperparameters_and_explicit_options_take_precedence(finished, tmp_path):
    source, out = finished

    def train_and_read_hyp(name, *options):
        yolobatch("train", "--data", source, "--out", out, *TINY, "--name", name, *options).assert_succeeded()
        return yaml.safe_load((out / f"runs/{name}/config.yaml").read_text())["chosen_hyp"]

    (tmp_path / "hyp.yaml").write_text("cls: 0.3\nmuon_lr: 0.002")
    assert train_and_read_hyp("exp").keys() - train_and_read_hyp("own", "--hyp", tmp_path / "hyp.yaml").keys() == {
        "cls",
        "muon_lr",
    }
    assert train_and_read_hyp("sgd", "--optimizer", "sgd") == train_and_read_hyp("classic", "--recipe", "classic") == {}
    both = ["--name", "both", "--hyp", tmp_path / "hyp.yaml", "--adam"]
    yolobatch("train", "--data", source, "--out", out, *TINY, *both).assert_refused("muon_lr", "no effect")


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        (np.linspace(0.1, 0.5, 20), "still improving"),
        ([*np.linspace(0.1, 0.5, 10), *np.linspace(0.5, 0.4, 20)], "overfitting"),
        ([0.1, 0.3, *[0.5, 0.505] * 20], "levelled off"),
    ],
)
def test_the_report_describes_the_validation_trend(scores, verdict):
    assert verdict in describe_trend([{"map50_95": str(score)} for score in scores])
    assert describe_trend([{"map50_95": ""}] * 9 + [{"map50_95": "0.5"}]) is None


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 4])
def test_resume_is_bit_identical_before_and_after_layers_are_unfrozen(shapes, tmp_path, monkeypatch, step):
    (tmp_path / "hyp.yaml").write_text("frozen_share: 0.5")
    command = ["train", "--data", shapes, "--out", tmp_path, *TINY, "--hyp", tmp_path / "hyp.yaml"]
    yolobatch(*command, "--name", "straight").assert_succeeded()
    stop_at_step(monkeypatch, step)
    assert yolobatch(*command).status == 75
    assert f"resuming at step {step + 1}" in yolobatch(*command).assert_succeeded()
    assert hash_files(tmp_path / "runs/exp/weights") == hash_files(tmp_path / "runs/straight/weights")
