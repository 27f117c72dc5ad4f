"""Perceptual signatures, by which weights recognise a duplicate of a training image without the original."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from yolobatch.data.preparation.results import decode_result, read_previous_results
from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord, compute_image_keys
from yolobatch.imaging.decoding import check_image
from yolobatch.imaging.thumbnails import DETAIL_SIDE, SIDE, THUMBNAIL_BYTES, unpack_detail_maps
from yolobatch.structures.geometry import convert_xyxy_to_cxcywh
from yolobatch.workspace.layout import Workspace

# `hash`: the signs of 256 DCT coefficients of the thumbnail, then of 256 of its detail map.
# `boxes`: their count modulo 256, and their mean centre x, centre y, width and height in 255ths of the image.
SIGNATURE = np.dtype([("key", "<u8"), ("hash", "<u8", 8), ("boxes", "u1", 5)])
MAX_SIGNATURES = 750_000  # in one weights file: safetensors limits its header to 100 MB

# Hamming distances. Unrelated images differ in about half of the bits.
_MAX_COARSE_DISTANCE = 14  # of the first 64 bits, which are the lowest frequencies
_MAX_DISTANCE = 96  # of all 512 bits
_MAX_DISTANCE_WITH_EQUAL_BOXES = 144
_BOX_TOLERANCE = (0, 2, 2, 2, 2)
_MAX_VARIANTS = 4  # of one image in a training set; with more close matches, the camera is taken to be fixed
_DISTANCE_NOISE = 16  # a ratio of smaller distances means nothing
_FIRST_DETAIL_FREQUENCY = 4  # the detail map has little energy below it
_ORIENTATIONS = 8
_BATCH_SIZE = 1024


def compute_signatures(records: Sequence[ImageRecord], thumbnails: np.ndarray, orientation: int = 0) -> np.ndarray:
    """Return a SIGNATURE for each image. The bits of `orientation` flip it horizontally, flip it vertically and
    transpose it, in that order. `thumbnails` is uint8 (n, THUMBNAIL_BYTES).
    """
    signatures = np.zeros(len(records), SIGNATURE)
    signatures["key"] = compute_image_keys(list(records))
    coarse_first = np.argsort(np.maximum(*np.indices((SIDE, SIDE))), axis=None, kind="stable")
    for start in range(0, len(records), _BATCH_SIZE):
        batch = thumbnails[start : start + _BATCH_SIZE]
        grey = _compute_dct_signs(batch[:, : SIDE**2], SIDE, 0, orientation)[:, coarse_first]
        detail = _compute_dct_signs(unpack_detail_maps(batch), DETAIL_SIDE, _FIRST_DETAIL_FREQUENCY, orientation)
        bits = np.ascontiguousarray(np.packbits(np.hstack([grey, detail]), axis=1))
        signatures["hash"][start : start + _BATCH_SIZE] = bits.view("<u8")
    counts = np.array([record.instance_count for record in records], int)
    labelled = [record for record in records if record.instance_count]
    mean_xyxy = np.reshape([record.instances.xyxy.mean(0) for record in labelled], (-1, 4))
    mean_xyxy /= np.reshape([(record.width, record.height) * 2 for record in labelled], (-1, 4))
    centres, sizes = np.hsplit(convert_xyxy_to_cxcywh(mean_xyxy), 2)
    centres = np.abs((orientation & 1, orientation >> 1 & 1) - centres)
    step = -1 if orientation & 4 else 1
    cxcywh = np.hstack([centres[:, ::step], sizes[:, ::step]])
    signatures["boxes"][counts > 0] = np.column_stack([counts[counts > 0] % 256, (cxcywh.clip(0, 1) * 255).round()])
    return signatures


def _compute_dct_signs(maps: np.ndarray, side: int, first_frequency: int, orientation: int) -> np.ndarray:
    """Return bool (n, SIDE**2). The basis is rounded to integers, so that the result is exact on any machine."""
    basis = (1024 * np.cos(np.pi * np.outer(np.arange(SIDE) + first_frequency, np.arange(side) + 0.5) / side)).round()
    squares = maps.reshape(-1, side, side)[:, :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]
    squares = squares.transpose(0, 2, 1) if orientation & 4 else squares
    return (basis @ np.ascontiguousarray(squares, float) @ basis.T > 0).reshape(len(maps), -1)


def match_signatures(
    records: Sequence[ImageRecord], thumbnails: np.ndarray, references: np.ndarray
) -> dict[int, set[int]]:
    """Map the index of each image that duplicates some `references`, in any orientation, to their keys.

    With a fixed camera, new images hash as closely as duplicates do. So a match needs equal boxes too, unless it is
    much closer than the other references and few other images match that reference. The search is exhaustive.
    """
    oriented = np.stack([compute_signatures(records, thumbnails, index) for index in range(_ORIENTATIONS)], axis=1)
    coarse, by_boxes, by_hash = references["hash"][:, 0].copy(), {}, {}
    for index in np.flatnonzero(unpack_detail_maps(thumbnails).any(1)).tolist():  # a blank image matches nothing
        query = oriented[index]
        is_close = np.bitwise_count(query["hash"][:, :1] ^ coarse) <= _MAX_COARSE_DISTANCE
        orientations, reference_indices = np.divmod(np.flatnonzero(is_close), len(references))
        query, candidates = query[orientations], references[reference_indices]
        distances = np.bitwise_count(query["hash"] ^ candidates["hash"]).sum(1)
        box_errors = np.abs(query["boxes"].astype(int) - candidates["boxes"])
        has_equal_boxes = (box_errors <= _BOX_TOLERANCE).all(1) & query["boxes"].any(1)
        is_match = distances <= _MAX_DISTANCE
        if len(distances) > _MAX_VARIANTS:
            is_match &= 2 * distances + _DISTANCE_NOISE <= np.partition(distances, _MAX_VARIANTS)[_MAX_VARIANTS]
        by_hash[index] = set(candidates["key"][is_match].tolist())
        by_boxes[index] = set(
            candidates["key"][has_equal_boxes & (distances <= _MAX_DISTANCE_WITH_EQUAL_BOXES)].tolist()
        )
    match_counts = Counter(key for keys in by_hash.values() for key in keys)
    for index, keys in by_hash.items():
        by_boxes[index].update(key for key in keys if match_counts[key] <= _MAX_VARIANTS)
    return {index: keys for index, keys in by_boxes.items() if keys}


def read_thumbnails(dataset: Dataset, records: Sequence[ImageRecord]) -> np.ndarray:
    """Return uint8 (n, THUMBNAIL_BYTES), with zeros for a lost image. Only what `convert` has not cached is decoded."""
    digests, cached = {record.digest for record in records}, {}
    for result_record in read_previous_results(dataset.workspace):
        image = decode_result(result_record.result).image
        if image and image.digest in digests and len(image.thumbnail) == THUMBNAIL_BYTES:
            cached[image.digest] = image.thumbnail

    def read_thumbnail(record: ImageRecord) -> bytes:
        return check_image(data).thumbnail if (data := dataset.try_read_image(record)) else bytes(THUMBNAIL_BYTES)

    missing = [record for record in records if record.digest not in cached]
    cached |= zip(
        [record.digest for record in missing], dataset.workspace.out.map(read_thumbnail, missing), strict=True
    )
    return np.frombuffer(b"".join(cached[record.digest] for record in records), np.uint8).reshape(-1, THUMBNAIL_BYTES)


def recover_signatures(keys: np.ndarray, workspace: Workspace) -> np.ndarray:
    """Return the signatures of those images with these `keys` that some dataset version in OUT holds."""
    parts = [np.empty(0, SIGNATURE)]
    for version_id in workspace.versions.list_names():
        if len(keys) and (dataset := Dataset(workspace.get_main_workspace(), version_id)).exists():
            records = dataset.load_manifest().image_records
            if records := [records[index] for index in np.flatnonzero(np.isin(compute_image_keys(records), keys))]:
                parts.append(compute_signatures(records, read_thumbnails(dataset, records)))
                keys = np.setdiff1d(keys, parts[-1]["key"])
    return merge_signatures(*parts)


def merge_signatures(*parts: np.ndarray) -> np.ndarray:
    """Return the first signature of each key, in the order given, and at most MAX_SIGNATURES."""
    merged = np.concatenate(parts)
    return merged[np.sort(np.unique(merged["key"], return_index=True)[1])[:MAX_SIGNATURES]]
