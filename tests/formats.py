"""Writers of small labelled datasets in every format. A box is (name, x0, y0, x1, y1), in pixels."""

import csv
import io
import json
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

import numpy as np
import yaml
from PIL import Image

SIZE = (96, 64)
BOXES = [("cat", 12, 8, 60, 40), ("dog", 48, 32, 72, 56)]


def generate_image(seed, size=SIZE):
    """A smooth picture that resembles no other seed's."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def make_jpeg(seed, size=SIZE):
    return encode_image(generate_image(seed, size))


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def format_voc_object(name, x0, y0, x1, y1, extra=""):
    corners = f"<xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax>"
    return f"<object>{extra}<name>{escape(name)}</name><bndbox>{corners}</bndbox></object>\n"


def format_voc_xml(boxes=BOXES, size=SIZE, extra=""):
    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>\n" if size else ""
    return f"<annotation>\n{extra}{stated}{''.join(format_voc_object(*box) for box in boxes)}</annotation>\n"


def list_class_names(labels):
    return sorted({box[0] for boxes in labels.values() for box in boxes})


def make_voc_files(labels, size=SIZE):
    return {f"Annotations/{stem}.xml": format_voc_xml(boxes, size) for stem, boxes in labels.items()}


def make_yolo_files(labels, size=SIZE):
    names, (width, height) = list_class_names(labels), size
    files = {"data.yaml": yaml.safe_dump({"train": "images", "names": names}, allow_unicode=True)}
    for stem, boxes in labels.items():
        files[f"labels/{stem}.txt"] = "".join(
            f"{names.index(name)} {(x0 + x1) / 2 / width} {(y0 + y1) / 2 / height} "
            f"{(x1 - x0) / width} {(y1 - y0) / height}\n"
            for name, x0, y0, x1, y1 in boxes
        )
    return files


def make_coco_document(labels, size=SIZE):
    names = list_class_names(labels)
    return {
        "images": [
            {"id": number, "file_name": f"{stem}.jpg", "width": size[0], "height": size[1]}
            for number, stem in enumerate(labels)
        ],
        "categories": [{"id": number + 1, "name": name} for number, name in enumerate(names)],
        "annotations": [
            {"image_id": number, "category_id": names.index(name) + 1, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for number, boxes in enumerate(labels.values())
            for name, x0, y0, x1, y1 in boxes
        ],
    }


def make_coco_files(labels, size=SIZE):
    return {"annotations/instances.json": json.dumps(make_coco_document(labels, size), ensure_ascii=False, indent=1)}


def make_labelme_files(labels, size=SIZE):
    def document(stem, boxes):
        shapes = [{"label": name, "shape_type": "rectangle", "points": [box[:2], box[2:]]} for name, *box in boxes]
        return {"shapes": shapes, "imagePath": f"{stem}.jpg", "imageWidth": size[0], "imageHeight": size[1]}

    return {
        f"images/{stem}.json": json.dumps(document(stem, boxes), ensure_ascii=False, indent=1)
        for stem, boxes in labels.items()
    }


def make_cvat_files(labels, size=SIZE):
    images = "".join(
        f'<image name={quoteattr(stem + ".jpg")} width="{size[0]}" height="{size[1]}">\n'
        + "".join(f'<box label={quoteattr(n)} xtl="{a}" ytl="{b}" xbr="{c}" ybr="{d}"/>\n' for n, a, b, c, d in boxes)
        + "</image>\n"
        for stem, boxes in labels.items()
    )
    return {"annotations.xml": f"<annotations>\n{images}</annotations>\n"}


def make_label_studio_tasks(labels, size=SIZE):
    def result(name, x0, y0, x1, y1):
        values = (100 * value / side for value, side in zip((x0, y0, x1 - x0, y1 - y0), size * 2, strict=True))
        value = dict(zip(("x", "y", "width", "height"), values, strict=True)) | {"rectanglelabels": [name]}
        return {"original_width": size[0], "original_height": size[1], "type": "rectanglelabels", "value": value}

    return [
        {
            "data": {"image": f"/data/upload/1/{0xABC00000 + number:x}-{quote(stem)}.jpg"},
            "annotations": [{"result": [result(*box) for box in boxes], "was_cancelled": False}],
        }
        for number, (stem, boxes) in enumerate(labels.items())
    ]


def make_label_studio_files(labels, size=SIZE):
    return {"project.json": json.dumps(make_label_studio_tasks(labels, size), ensure_ascii=False, indent=1)}


def make_csv_files(labels, size=SIZE):
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"])
    writer.writerows([f"{stem}.jpg", *size, *box] for stem, boxes in labels.items() for box in boxes or [()])
    return {"boxes.csv": text.getvalue()}


WRITERS = {
    "voc": make_voc_files,
    "yolo": make_yolo_files,
    "coco": make_coco_files,
    "labelme": make_labelme_files,
    "cvat": make_cvat_files,
}
WRITERS |= {"labelstudio": make_label_studio_files, "csv": make_csv_files}


def make_dataset_files(kind="voc", labels=None):
    """The files of a whole dataset: by default ten pictures, each with BOXES."""
    labels = labels or {f"p{number}": BOXES for number in range(10)}
    return {f"images/{stem}.jpg": make_jpeg(number) for number, stem in enumerate(labels)} | WRITERS[kind](labels)
