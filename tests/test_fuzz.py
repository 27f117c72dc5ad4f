"""Every file that we read, damaged at random, gives a result or a message that names it.

FUZZ_SECONDS=240 runs for that long in all, and FUZZ_SEED=N starts from another seed. A failure names its seed.
"""

import base64
import itertools
import json
import os
import random
import shutil
import time

import cv2
import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from tests import formats
from tests.checkpoints import ANCHOR_BASED, ANCHOR_FREE, build_checkpoint, build_small_weights
from tests.harness import ROOT, yolobatch
from tests.mutations import apply_repeatedly, mutate_bytes, mutate_file, mutate_value, mutate_zip
from tests.timeouts import fail_after
from yolobatch.config.arguments import merge_config_file
from yolobatch.config.hyperparameters import Hyperparameters, parse_hyperparameters
from yolobatch.config.options import Config
from yolobatch.data.discovery.index import build_index
from yolobatch.data.preparation.convert import convert_shard
from yolobatch.data.splitting.split import split_dataset
from yolobatch.errors import UserError
from yolobatch.models.anchors.files import parse_anchors
from yolobatch.models.detector import Detector
from yolobatch.models.spec import parse_spec
from yolobatch.models.weights.files import parse_weights
from yolobatch.pipeline.executors.slurm.profile import read_profile
from yolobatch.report.audit import render_audit_page
from yolobatch.workspace.layout import Workspace

SECONDS, FIRST_SEED = float(os.environ.get("FUZZ_SECONDS", 0)), int(os.environ.get("FUZZ_SEED", 0))
CASE_TIMEOUT_SECONDS, MESSAGE_LENGTH = 120, 1500
LABELS = {f"p{number}": formats.BOXES for number in range(4)}


def run_fuzz_cases(case, quick_count, share):
    """Call `case` with one seeded generator after another. It returns the message, or None for a result."""
    deadline, messages = time.monotonic() + SECONDS * share, []
    for seed in itertools.count(FIRST_SEED):
        if len(messages) >= quick_count and time.monotonic() > deadline:
            break
        try:
            with fail_after(CASE_TIMEOUT_SECONDS):
                messages.append(message := case(random.Random(seed)))
            assert len(message or "") < MESSAGE_LENGTH
        except BaseException as error:
            error.add_note(f"FUZZ_SEED={seed}")
            raise
    print(f"{len(messages)} cases, {messages.count(None)} read")
    assert None in messages and any(messages), "the damage is too heavy or too light to show anything"


def get_error_message(read, *names):
    """The message with which `read` stops, if it does. It must hold one of `names`."""
    try:
        read()
    except UserError as error:
        assert any(name in str(error) for name in names), str(error)
        return str(error)
    return None


def make_voc_source():
    turned = "<robndbox><cx>40</cx><cy>30</cy><w>20</w><h>10</h><angle>1</angle></robndbox>"
    outlined = "<polygon><x1>1</x1><y1>2</y1><x2>30</x2><y2>40</y2></polygon><difficult>1</difficult>"
    extra = "".join(f"<object><name>cat</name>{shape}</object>\n" for shape in (turned, outlined))
    text = '<?xml version="1.0" encoding="utf-8"?>\n' + formats.format_voc_xml(
        extra=f"<filename>p0.jpg</filename>\n{extra}"
    )
    lists = {"ImageSets/Main/train.txt": "p0\np1\np2\n", "ImageSets/Main/val.txt": "p3\n", "classes.txt": "dog\ncat\n"}
    return formats.make_dataset_files("voc", LABELS), {
        "Annotations/p0.xml": text,
        "Annotations/stray.xml": text,
        **lists,
    }


def make_yolo_source():
    description = "path: ../set\ntrain: [images]\nval: val.txt\nnc: 2\nnames: {0: cat, 1: dog}\nkpt_shape: [1, 2]\n"
    rows = "0 0.5 0.5 0.2 0.2\n1 0.3 0.3 0.1 0.1 0.9\n1 0.3 0.3 0.2 0.2 0.3 0.3\n"
    return formats.make_dataset_files("yolo", LABELS), {
        "data.yaml": description,
        "val.txt": "./images/p3.jpg\n",
        "labels/p0.txt": rows,
    }


def make_darknet_source():
    files = {name: data for name, data in formats.make_dataset_files("yolo", LABELS).items() if name != "data.yaml"}
    return files, {"obj.names": "cat\ndog\n", "labels/p0.txt": "0 0.1 0.1 0.5 0.1 0.5 0.6\n", "test.txt": "p1.jpg\n"}


def make_coco_source():
    document = formats.make_coco_document({"p0": formats.BOXES, "p1": formats.BOXES})
    document["annotations"][0] |= {"bbox": [], "segmentation": [[1, 2, 30, 4, 30, 40]], "iscrowd": 0}
    document["categories"][0]["supercategory"] = "animal"
    return formats.make_dataset_files("coco", LABELS), {"annotations/instances.json": json.dumps(document, indent=0)}


def make_labelme_source():
    files = formats.make_dataset_files("labelme", LABELS)
    document = json.loads(files["images/p0.json"])
    document["shapes"][0]["shape_type"] = "circle"
    embedded = document | {"imagePath": "z.jpg", "imageData": base64.b64encode(formats.make_jpeg(9)).decode()}
    return files, {"images/p0.json": json.dumps(document), "images/z.json": json.dumps(embedded)}


def make_cvat_source():
    shapes = (
        '<ellipse label="cat" cx="40" cy="30" rx="9" ry="5" rotation="30"/>\n'
        '<polygon label="dog" points="1,2;30,4;9,40"/>\n'
        '<mask label="cat" left="1" top="2" width="9" height="9"><attribute name="difficult">1</attribute></mask>\n'
    )
    text = formats.make_cvat_files(LABELS)["annotations.xml"].replace("</image>", f"{shapes}</image>", 1)
    listed = "<meta><task><labels><label><name>dog</name></label></labels></task></meta>\n"
    return formats.make_dataset_files("cvat", LABELS), {
        "annotations.xml": text.replace("<image ", f'{listed}<image subset="train" ', 1)
    }


def make_label_studio_source():
    tasks = formats.make_label_studio_tasks({"p0": formats.BOXES, "p1": formats.BOXES[:1]})
    first, second = tasks[0]["annotations"][0]["result"]
    first["value"]["rotation"], second["value"] = 30, {"points": [[1, 2], [30, 4], [9, 40]], "polygonlabels": ["dog"]}
    tasks.append({"image": "p2.jpg", "annotation_id": 1, "label": [first["value"] | {"rotation": 0}]})
    return formats.make_dataset_files("labelstudio", LABELS), {"project.json": json.dumps(tasks, indent=0)}


def make_csv_source():
    files = formats.make_dataset_files("csv", LABELS)
    return files, {"boxes.csv": files["boxes.csv"], "val.csv": 'image;label;cx;cy;w;h\np3.jpg;"cat";0,5;0,5;0,2;0,2\n'}


def make_image_source():
    picture = formats.generate_image(0)
    exif = picture.getexif()
    exif[0x0112] = 3
    images = [formats.encode_image(picture, kind) for kind in ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF")]
    images += [formats.encode_image(picture, kind, exif=exif) for kind in ("JPEG", "PNG")]
    images += [formats.encode_image(picture, progressive=True), formats.encode_image(picture.convert("CMYK"))]
    images += [formats.encode_image(picture.convert(mode), "TIFF") for mode in ("I", "F")]
    deep = np.asarray(picture).astype(np.uint16) * 16
    images += [cv2.imencode(suffix, deep)[1].tobytes() for suffix in (".png", ".tif", ".ppm")]
    images += [formats.encode_image(Image.merge("LA", picture.split()[:2]), "PNG")]
    files = formats.make_dataset_files("yolo", LABELS) | {
        f"labels/q{n}.txt": "0 0.5 0.5 0.2 0.2\n" for n in range(len(images))
    }
    return files, {f"images/q{number}.png": image for number, image in enumerate(images)}


@pytest.mark.parametrize(
    "source",
    [
        make_voc_source,
        make_yolo_source,
        make_darknet_source,
        make_coco_source,
        make_labelme_source,
        make_cvat_source,
        make_label_studio_source,
        make_csv_source,
        make_image_source,
    ],
)
def test_a_dataset(tmp_path, source):
    files, targets = source()
    folder, out = formats.write_files(tmp_path / "source", files | targets), tmp_path / "out"
    config = Config(data=str(folder), out=str(out), max_bad_fraction=0)

    def prepare():
        """The steps in this process, which is ten times as quick as the command."""
        workspace = Workspace(config.out, config.name)
        build_index(config, workspace)
        convert_shard(config, workspace, 0, 1)
        render_audit_page(split_dataset(config, workspace, 1)).encode()

    def case(rng):
        file = folder / (name := rng.choice(list(targets)))
        original = file.read_bytes()
        file.write_bytes(mutate_file(rng, name, original))
        try:
            # A sound file that contradicts others may be met in one of those.
            message = get_error_message(prepare, str(folder), *files, *targets)
            if rng.random() < 0.05:
                outcome = yolobatch("prepare", "--data", folder, "--out", out, "--max-bad-fraction", 0, "--shards", 1)
                assert bool(outcome.status) == bool(message), outcome.text
            return message
        finally:
            file.write_bytes(original)
            shutil.rmtree(out, ignore_errors=True)

    run_fuzz_cases(case, 30, share=0.08)


def test_a_file_that_an_option_names(tmp_path):
    def parsed_by(parse):
        return lambda file: parse(file.read_bytes(), str(file))

    def config(file):
        merge_config_file({"config": str(file)})

    options = "data: set\nepochs: 3\nfreeze: [0, 1]\nclasses: [a, b]\nrename: {a: b}\nimg-size: 64\ndevice: 0\n"
    samples = [
        ("config.yaml", options + "group_by: ^a\nencoding: gbk\nstorage_options: {s3: {anon: true}}\n", config),
        ("site.yaml", (ROOT / "slurm/profiles/example.yaml").read_text(), lambda file: read_profile(str(file))),
        ("hyp.yaml", yaml.safe_dump(Hyperparameters().model_dump()), parsed_by(parse_hyperparameters)),
        ("anchors.txt", "Best Anchors = [[10, 13], [16, 30]]\nBest Ratios = [1]\n", parsed_by(parse_anchors)),
        ("anchors.json", '{"anchors": [[10, 13], [16, 30]], "used": "fitted"}', parsed_by(parse_anchors)),
        ("anchors.yaml", ANCHOR_BASED.decode(), parsed_by(parse_anchors)),
    ]

    def case(rng):
        name, text, read = rng.choice(samples)
        (file := tmp_path / name).write_bytes(mutate_file(rng, name, text.encode()))
        return get_error_message(lambda: read(file), str(file))

    run_fuzz_cases(case, 500, share=0.12)


def test_a_model_yaml():
    def build(data):
        spec = parse_spec(data, "model.yaml")
        assert parse_spec(spec.to_yaml().encode(), "saved.yaml").to_dict() == spec.to_dict()
        Detector(spec, [""] * spec.nc)

    def case(rng):
        text = rng.choice(
            [ANCHOR_BASED, ANCHOR_FREE, ANCHOR_BASED.replace(b"[[10, 13, 16, 30], [30, 61, 62, 45]]", b"3")]
        )
        return get_error_message(lambda: build(mutate_file(rng, "model.yaml", text)), "model.yaml", "the model's YAML")

    run_fuzz_cases(case, 150, share=0.12)


def load_and_check_weights(data):
    weights = parse_weights(data, "best.pt")
    json.dumps(weights.classes, ensure_ascii=False).encode()
    assert len(weights.classes) == weights.spec.nc and (weights.img_size is None or weights.img_size > 0)


def test_our_weights():
    samples = [build_small_weights(text).to_bytes() for text in (ANCHOR_BASED, ANCHOR_FREE)]

    def case(rng):
        data = rng.choice(samples)
        end = 8 + int.from_bytes(data[:8], "little")
        header, kind = json.loads(data[8:end]), rng.random()
        if kind < 0.25:
            return get_error_message(
                lambda: load_and_check_weights(apply_repeatedly(rng, mutate_bytes, data)), "best.pt"
            )
        if kind < 0.5:
            header = mutate_value(rng, header)
        else:
            about = header["__metadata__"]
            about["yolobatch"] = json.dumps(apply_repeatedly(rng, mutate_value, json.loads(about["yolobatch"])))
        encoded = json.dumps(header).encode()
        return get_error_message(
            lambda: load_and_check_weights(len(encoded).to_bytes(8, "little") + encoded + data[end:]), "best.pt"
        )

    run_fuzz_cases(case, 300, share=0.08)


def test_a_checkpoint():
    anchored = build_small_weights(ANCHOR_BASED).tensors | {"model.7.anchors": torch.ones(2, 2, 2)}
    samples = [
        (tensors, {"yaml": yaml.safe_load(text), "names": {0: "cat", 1: "dog"}, "stride": torch.tensor([4.0, 8.0])})
        for tensors, text in ((anchored, ANCHOR_BASED), (build_small_weights(ANCHOR_FREE).tensors, ANCHOR_FREE))
    ]
    saved = [build_checkpoint(*sample) for sample in samples]

    def case(rng):
        if rng.random() < 0.4:
            tensors, attributes = rng.choice(samples)
            changed = mutate_value(rng, attributes)
            data = build_checkpoint(tensors, changed if isinstance(changed, dict) else {})
        else:
            data = rng.choice([mutate_zip, mutate_zip, mutate_bytes])(rng, rng.choice(saved))
        return get_error_message(lambda: load_and_check_weights(data), "best.pt")

    run_fuzz_cases(case, 80, share=0.12)
