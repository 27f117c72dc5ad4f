"""Injection of errors into labels, which are lists of (class name, x0, y0, x1, y1)."""

from xml.etree import ElementTree

KINDS = ("missing", "wrong_class", "misplaced", "spurious")


def read_voc_boxes(voc_file):
    return [
        (box.findtext("name"), *(float(box.findtext(f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax")))
        for box in ElementTree.parse(voc_file).iterfind("object")
    ]


def compute_iou(first, second):
    width, height = (min(first[axis + 2], second[axis + 2]) - max(first[axis], second[axis]) for axis in (0, 1))
    intersection = max(width, 0) * max(height, 0)
    return intersection / (sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)) - intersection)


def inject_label_errors(labels, sizes, classes, fraction, rng):
    """Corrupt one box in `fraction` of the images, cycling through KINDS. Return the (kind, box) by image name."""
    injected, names = {}, [name for name in sorted(labels) if labels[name]]
    for index, name in enumerate(rng.sample(names, round(fraction * len(labels)))):
        kind, boxes, (width, height) = KINDS[index % 4], labels[name], sizes[name]
        box_index = rng.randrange(len(boxes))
        class_name, *box = boxes[box_index]
        box_width, box_height = box[2] - box[0], box[3] - box[1]
        if kind == "missing":
            del boxes[box_index]
        elif kind == "wrong_class":
            boxes[box_index] = rng.choice([other for other in classes if other != class_name]), *box
        elif kind == "misplaced":  # move the edges independently until the IoU with the object is 0.2 to 0.5
            moved = box
            while not (moved[0] < moved[2] and moved[1] < moved[3] and 0.2 <= compute_iou(box, moved) < 0.5):
                edges = zip(box, (box_width, box_height) * 2, (width, height) * 2, strict=True)
                moved = [min(max(edge + rng.uniform(-0.5, 0.5) * side, 0), end) for edge, side, end in edges]
            boxes[box_index] = class_name, *(box := moved)
        else:  # the candidate with the lowest IoU with any object
            starts = [(rng.uniform(0, width - box_width), rng.uniform(0, height - box_height)) for _ in range(20)]
            candidates = [(x, y, x + box_width, y + box_height) for x, y in starts]
            box = min(candidates, key=lambda candidate: max(compute_iou(candidate, other[1:]) for other in boxes))
            boxes.append((rng.choice(classes), *box))
        injected[name] = kind, tuple(box)
    return injected
