"""Random commands, edits and kills on one OUT. YOLOBATCH_TEST_SEQUENCES sets the number of sequences."""

import os
import random
import shutil

import pytest
from PIL import Image

from tests.dataset.prepared import find_links, read_version_images
from tests.harness import TINY, hash_files
from tests.pipeline.killing import KILLED, run_killed
from yolobatch.data.store.catalog import find_latest_dataset
from yolobatch.demo import write_demo_dataset
from yolobatch.storage import Location
from yolobatch.workspace.layout import Workspace

pytestmark = pytest.mark.slow

ACTION_COUNT = 16
CONFLICTING_PATHS = [
    "dataset/images/train/0030.jpg",
    "dataset/labels/train/0031.txt",
    "dataset/labels/notes.txt",
    "runs/exp/weights/best.pt",
    "runs/exp/export/model.engine",
    "runs/exp/export/model.torchscript",
    "runs/exp/tensorboard/events.out.tfevents.000002",
    "runs/exp/replacement/results.csv",
]


class SimulatedUser:
    def __init__(self, source, out, seed):
        self.source, self.out, self.random = source, out, random.Random(seed)
        self.images, self.last = 24, None
        self.files = {}  # path in OUT -> the content that the user wrote
        self.best = out / "runs/exp/weights/best.safetensors"
        self.model = self.best.read_bytes()
        self.source_digests = hash_files(source)  # after the user's last edit

    def edit_out(self):
        directory = self.random.choice(["dataset", "runs/exp/predictions", "runs/exp", "runs/exp/replacement", None])
        candidates = sorted(file for file in (self.out / (directory or "none")).rglob("*") if file.is_file())
        inputs = (".yolobatch", "weights", "logs", "model.yaml", "anchors.json", "metrics.json", "audit.json")
        candidates = [
            file for file in candidates if not set(file.parts) & {*inputs, "results.csv", "images", "train_batch.jpg"}
        ]
        candidates = [file for file in candidates if directory != "runs/exp" or "predictions" not in file.parts]
        file = self.random.choice(candidates or [self.out / name for name in CONFLICTING_PATHS])
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        self.files[file] = f"0 0.5 0.5 {self.random.random()} 0.25\n".encode()
        file.write_bytes(self.files[file])

    def edit_source(self):
        self.images += 4
        write_demo_dataset(Location.from_url(extended_source := self.source.parent / "more"), self.images)
        shutil.copytree(extended_source, self.source, dirs_exist_ok=True)
        self.source_digests = hash_files(self.source)

    def overwrite_images(self, images):
        """Save up to 5 of `images` again in place, as an image editor does. Return their new contents."""
        selected = self.random.sample(images, min(5, len(images)))
        for file in selected:
            Image.open(file).rotate(180).save(file, quality=self.random.randint(50, 95))
        return {file: file.read_bytes() for file in selected}

    def overwrite_source_images(self):
        self.overwrite_images(sorted(self.source.glob("JPEGImages/*")))
        self.source_digests = hash_files(self.source)

    def overwrite_dataset_images(self):
        images = [file for file in sorted(self.out.glob("dataset/images/*/*")) if file.stat().st_size]  # after a kill
        self.files |= self.overwrite_images([file for file in images if file not in self.files])

    def take_files_away(self):
        for file in self.files:
            file.unlink()
        self.files.clear()

    def command(self):
        data, choice = ["--data", self.source], self.random.choice
        train = [choice(["train", "train", "run"]), *data, *TINY, "--epochs", 1, "--seed", choice([0, 1])]
        commands = [
            ["prepare", *data, "--val-fraction", choice([0.1, 0.3])],
            ["predict", "--source", self.source / "JPEGImages", "--conf", choice([0.001, 0.25])],
            ["predict", "--source", self.source / "JPEGImages", "--no-pictures"],
            choice([["evaluate"], ["evaluate", *data], ["export", "--formats", "torchscript"], ["clean"]]),
            train,
            [*train, "--overwrite"],
            [*train, "--overwrite", "--weights", self.best],
            [*train, "--overwrite", *choice([["--freeze", 99], ["--anchor-count", 7]])],
        ]
        self.last = self.last if self.last and self.random.random() < 0.3 else choice(commands)
        kill_point = (
            choice(["", "dataset/", "labels/", "safetensors", "exp/.yolobatch/train"]),
            self.random.randrange(40),
        )
        return self.check(self.last, *(kill_point if self.random.random() < 0.5 else ()))

    def check(self, command, *kill):
        result = run_killed(
            [*command, "--out", self.out, *([] if command[0] in ("export", "review", "clean") else ["--shards", 1])],
            *kill,
        )
        print(*command, kill, result.status, result.text, sep=" ")
        assert hash_files(self.source) == self.source_digests and "would have no effect" not in result.text

        kept = [file.read_bytes() for file in self.out.glob("kept/**/*") if file.is_file()]
        for file, data in list(self.files.items()):
            if not (file.exists() and file.read_bytes() == data):
                assert data in kept and (result.status == KILLED or "Kept" in result.text), f"{file} was lost"
                del self.files[file]
        if self.best.read_bytes() != self.model:
            assert "--overwrite" in command and "--freeze" not in command and "--anchor-count" not in command
            markers = self.out.glob("runs/exp/**/.yolobatch/train/*.done.json")
            finished = [marker.parents[2] / "weights/best.safetensors" for marker in markers]
            self.model = self.best.read_bytes()
            assert self.model in [file.read_bytes() for file in finished]
        return result


@pytest.mark.parametrize("seed", range(int(os.environ.get("YOLOBATCH_TEST_SEQUENCES", 3))))
def test_no_sequence_loses_a_users_file_or_a_finished_model(finished, seed):
    user = SimulatedUser(*finished, seed)
    first_version = find_latest_dataset(Workspace(str(user.out), "exp"))
    first_images = read_version_images(first_version)
    shutil.copytree(user.out / "runs/exp", user.out / "runs/first")  # it keeps the first version, and is not retrained
    actions = [user.command, user.edit_out, user.edit_source, user.take_files_away]
    actions = user.random.choices(actions, [11, 5, 1, 2], k=ACTION_COUNT)
    for action in (user.overwrite_source_images, user.overwrite_dataset_images):
        actions.insert(user.random.randrange(len(actions)), action)
    for action in actions:
        action()
    user.take_files_away()  # as the error messages suggest; every command must then succeed
    user.check(["train", "--data", user.source, *TINY, "--epochs", 1, "--seed", 2, "--overwrite"]).assert_succeeded()
    user.check(["predict", "--source", user.source / "JPEGImages"]).assert_succeeded()
    user.check(["clean"]).assert_succeeded()
    assert not find_links(user.out) and read_version_images(first_version) == first_images
    for name in ("exp", "first"):
        for command in (["evaluate", "--split", "train"], ["review"], ["export", "--formats", "torchscript"]):
            user.check([*command, "--name", name]).assert_succeeded()
