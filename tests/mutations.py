"""Random damage to files: to their bytes, their words, or the values in them."""

import copy
import io
import json
import re
import zipfile

import yaml

WORDS = [
    "", " ", "0", "-1", "1", "2", "0.5", "64", "4096", "1e9", "1e308", "-1e308", "1e-320", "1e999", "nan", "inf",
    "9" * 30, "9" * 5000, "²", "٣", "1_0", "0x10", "1,5", "null", "None", "true", "nc", "anchors", "a" * 5000,
    "猫", "😀", "…", "\0", "\n", "\t", "\x1b", "\u2028", "\ufeff", ".", "..", "/", "../..", "\\", "//a", "a/",
    ".jpg", "p1", "p1.jpg", "images", "train", "val", "test", "[", "]", "{", "}", "[]", "{}", "[[1]]", ":", "- ",
    "? ", "#", "&a", "*a", "&a [*a]", "!!set", "%s", "'", '"', "<", "&#0;", "&#xd83d;", "<a:b/>",
    "<![CDATA[x]]>", r'"\ud83d"', r"\ud83d", r'"\0"', r'"\UFFFFFFFF"', "[" * 200, "2001-02-30", "Conv", "Concat",
    "Detect", "C3", "SPP", "nn.Upsample",
]  # fmt: skip
VALUES = [
    None, True, False, 0, -1, 1, 2, 3, 7, 64, 1000, 10**9, 10**400, 0.5, 1e308, 1e-320, float("nan"),
    float("inf"), [], {}, [[]], [None], [1], [1, 2], [[1, 2], [3, 4]], ["a", "b", "c", "d"], {"a": 1},
    {"image_id": 0, "bbox": None}, "\ud83d", *WORDS,
]  # fmt: skip
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gbk", "latin-1"]


def mutate_bytes(rng, data):
    # Headers say most about a file, so they are hit more often.
    at = rng.randrange(min(len(data), rng.choice([64, 700, 1 << 30])) + 1)
    span = rng.choice([1, 1, 2, 4, 30])
    match rng.randrange(6):
        case 0:
            return data[:at]
        case 1:
            return data[:at] + data[at + span :]
        case 2:
            return data[:at] + data[at : at + span] * rng.choice([2, 50]) + data[at + span :]
        case 3:
            return data[:at] + rng.choice([b"\0", b"\xff", b"\x7f"]) * span + data[at + span :]
    return data[:at] + rng.randbytes(span) + data[at + span :]


def mutate_words(rng, data):
    """Replace a word or a number, or drop, repeat or move a line."""
    pieces = re.findall(rb"[\w.-]+|.", data, re.DOTALL) or [b""]
    if rng.random() < 0.8:
        words = [place for place, piece in enumerate(pieces) if piece[:1].isalnum()] or [0]
        place = rng.choice(words) if rng.random() < 0.85 else rng.randrange(len(pieces))
        pieces[place] = rng.choice(WORDS).encode() if rng.random() < 0.8 else pieces[rng.choice(words)]
        return b"".join(pieces)
    lines = data.splitlines(keepends=True) or [b""]
    line = lines.pop(rng.randrange(len(lines)))
    for _ in range(rng.randrange(3)):
        lines.insert(rng.randrange(len(lines) + 1), line)
    return b"".join(lines)


def mutate_value(rng, document):
    """A copy of nested lists and dicts, with one value replaced or removed."""
    holder, places = [copy.deepcopy(document)], []

    def collect(container):
        for key in container if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            if isinstance(container[key], dict | list):
                collect(container[key])

    collect(holder)
    container, key = rng.choice(places)
    if container is not holder and rng.random() < 0.15:
        del container[key]
    else:
        other, other_key = rng.choice(places)
        container[key] = copy.deepcopy(rng.choice(VALUES) if rng.random() < 0.75 else other[other_key])
    return holder[0]


def mutate_file(rng, name, data):
    """One to three faults of the kinds that suit a file of this name."""
    suffix, kind = name.rpartition(".")[2], rng.random()
    if suffix not in ("json", "yaml", "xml", "txt", "names", "csv"):
        change = mutate_bytes
    elif kind < 0.5 and suffix == "json":
        return json.dumps(apply_repeatedly(rng, mutate_value, json.loads(data))).encode()
    elif kind < 0.5 and suffix == "yaml":
        return yaml.safe_dump(apply_repeatedly(rng, mutate_value, yaml.safe_load(data)), sort_keys=False).encode()
    elif kind > 0.95:
        return mutate_words(rng, data).decode(errors="replace").encode(rng.choice(ENCODINGS), "replace")
    else:
        change = mutate_bytes if kind > 0.8 else mutate_words
    return apply_repeatedly(rng, change, data)


def mutate_zip(rng, data):
    """Damage that the archive's checksums do not show: mostly to its first member, a checkpoint's pickle."""
    with zipfile.ZipFile(io.BytesIO(data)) as original, zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        names = original.namelist()
        chosen = names[0] if rng.random() < 0.8 else rng.choice(names)
        for name in names:
            archive.writestr(name, mutate_bytes(rng, original.read(name)) if name == chosen else original.read(name))
    return buffer.getvalue()


def apply_repeatedly(rng, change, value):
    for _ in range(rng.choice([1, 1, 2, 3])):
        value = change(rng, value)
    return value
