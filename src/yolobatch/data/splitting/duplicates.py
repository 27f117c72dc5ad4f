"""Near-duplicate detection that is invariant to flips and 90-degree rotations, without comparing every pair."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from yolobatch.imaging.thumbnails import DETAIL_SIDE, SIDE, THUMBNAIL_BYTES, unpack_detail_maps

# Two images are near-duplicates if their thumbnail and detail-map correlations exceed either pair of thresholds.
STRICT_CORRELATION, STRICT_DETAIL_CORRELATION = 0.97, 0.55
LOOSE_CORRELATION, LOOSE_DETAIL_CORRELATION = 0.8, 0.72  # such as a copy whose highlights are clipped

_ORDERING_COUNT = 12  # independent orderings; near-duplicates are close together in at least one
_MIN_NEIGHBOURS, _PAIRS_PER_ORDERING = 4, 20_000  # successors that an image is compared with: more, in a small dataset
_FREQUENCY_COUNT = 6  # spatial frequencies per axis that the orderings use
_MIN_DETAILS = 8  # nonzero detail-map cells; images with fewer are compared by thumbnail only
_THREAD_COUNT = 2  # each holds a copy of all images' DCT coefficients
_CHUNK_SIZE = 2048  # rows processed at a time, to stay in the CPU cache


def find_near_duplicates(thumbnails: np.ndarray) -> list[tuple[int, int]]:
    """Return index pairs of near-duplicates in `thumbnails`, uint8 (n, THUMBNAIL_BYTES), the most similar first.

    The pairs are a spanning forest of the near-duplicate groups, so there are fewer than n. Missing detail maps are
    treated as zero.
    """
    count = len(thumbnails)
    if padding := THUMBNAIL_BYTES - thumbnails.shape[1]:
        thumbnails = np.pad(thumbnails, ((0, 0), (0, padding)))
    candidates, groups, matches = _find_candidate_pairs(thumbnails), DisjointSet(count), []
    for start in range(0, len(candidates), _CHUNK_SIZE):
        chunk = candidates[start : start + _CHUNK_SIZE]
        chunk = chunk[[groups.find_root(first) != groups.find_root(second) for first, second, _ in chunk.tolist()]]
        scores = _score_candidate_pairs(thumbnails[chunk[:, 0]], thumbnails[chunk[:, 1]], chunk[:, 2])
        for index in np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]:
            if groups.merge_sets(*(pair := chunk[index, :2].tolist())):
                matches.append((-scores[index], *pair))
    return [(first, second) for _, first, second in sorted(matches)]


def _build_orientation_indices(side: int) -> np.ndarray:
    """Return the (8, side * side) permutations of a square's cells under each flip and 90-degree rotation."""
    cells = np.arange(side * side).reshape(side, side)
    return np.array([np.rot90(square, quarters).ravel() for square in (cells, cells.T) for quarters in range(4)])


def _find_candidate_pairs(thumbnails: np.ndarray) -> np.ndarray:
    """Return (m, 3) rows of two image indices and the orientation that maps the second onto the first, best first.

    Each ordering puts every image in a canonical orientation that depends only on its contents, and sorts the images by
    the signs of random projections, so that similar ones share a long prefix. Only neighbours are compared: O(n log n),
    even when a fixed camera makes all images similar.
    """
    count, rng, permutations = len(thumbnails), np.random.default_rng(0), _build_orientation_indices(SIDE)
    cosines = np.cos(np.pi * np.outer(np.arange(SIDE) + 0.5, np.arange(_FREQUENCY_COUNT)) / SIDE)
    basis = np.kron(cosines, cosines)[:, 1:]  # without the mean
    basis = (basis / np.linalg.norm(basis, axis=0)).astype(np.float32)
    blocks = (
        thumbnails[start : start + _CHUNK_SIZE, : SIDE**2].astype(np.float32) for start in range(0, count, _CHUNK_SIZE)
    )
    features = np.concatenate([_multiply_in_chunks(block - block[:, :1], basis) for block in blocks])
    norms = np.linalg.norm(features, axis=1, keepdims=True)
    indices = np.flatnonzero(norms > SIDE / 2)  # a blank image matches nothing
    features = features[indices] / norms[indices]
    # A flip or rotation only permutes the DCT coefficients and changes their signs.
    transforms = np.array(
        [(basis[np.argsort(permutation)].T @ basis).round() for permutation in permutations], np.float32
    )
    relative = np.array(
        [
            [(permutations == second[np.argsort(first)]).all(1).argmax() for second in permutations]
            for first in permutations
        ]
    )

    neighbour_count = min(len(indices) - 1, max(_MIN_NEIGHBOURS, _PAIRS_PER_ORDERING // max(len(indices), 1)))
    if neighbour_count < 1:
        return np.empty((0, 3), np.int64)
    shapes = basis.shape[1], (basis.shape[1], 32)
    projections = [[rng.standard_normal(shape, np.float32) for shape in shapes] for _ in range(_ORDERING_COUNT)]

    def find_neighbours(ordering_index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the codes of the close pairs in one ordering, each with its relative orientation, and their scores."""
        direction, hyperplanes = projections[ordering_index]
        orientations = _multiply_in_chunks(features, (transforms @ direction).T).argmax(1)
        oriented = np.empty_like(features)
        for orientation, transform in enumerate(transforms):
            members = np.flatnonzero(orientations == orientation)
            oriented[members] = _multiply_in_chunks(features[members], transform)
        # Every second ordering centres the images on their mean, in case they are all similar.
        signs = _multiply_in_chunks(oriented, hyperplanes) > (
            oriented.mean(0) @ hyperplanes if ordering_index % 2 else 0
        )
        keys = np.packbits(signs).view(">u4").astype(np.uint64) << np.uint64(32)
        order = np.sort(keys | np.arange(len(indices), dtype=np.uint64)).astype(np.uint32)
        oriented, matches = oriented[order], []
        for step in range(1, neighbour_count + 1):
            score = np.einsum("ij,ij->i", oriented[:-step], oriented[step:])
            if len(near := np.flatnonzero(score > LOOSE_CORRELATION)):
                first, second = np.minimum(order[near], order[near + step]), np.maximum(order[near], order[near + step])
                code = (indices[first] * count + indices[second]) * len(permutations) + relative[
                    orientations[first], orientations[second]
                ]
                matches.append((code, score[near]))
        return matches

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        matches = [pair for pairs in pool.map(find_neighbours, range(_ORDERING_COUNT)) for pair in pairs]
    codes, scores = zip((np.empty(0, np.int64), np.empty(0, np.float32)), *matches, strict=True)
    unique, first_indices = np.unique(np.concatenate(codes), return_index=True)
    pairs, orientations = np.divmod(
        unique[np.argsort(-np.concatenate(scores)[first_indices], kind="stable")], len(permutations)
    )
    return np.column_stack([*np.divmod(pairs, count), orientations])


def _multiply_in_chunks(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return `rows @ matrix`, computed in chunks that are too small for BLAS to start threads.

    Those threads would spin on the cores that other processes need.
    """
    chunk_size = 200_000 // matrix.size
    chunked_count = len(rows) // chunk_size * chunk_size
    products = rows[:chunked_count].reshape(-1, chunk_size, len(matrix)) @ matrix
    return np.concatenate([products.reshape(-1, matrix.shape[1]), rows[chunked_count:] @ matrix])


def _score_candidate_pairs(first: np.ndarray, second: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Return the correlation of each pair of thumbnails if they are near-duplicates, or else 0."""
    second_greys, second_details = second[:, : SIDE**2].copy(), unpack_detail_maps(second)
    for orientation in np.unique(orientations[orientations > 0]):
        members = orientations == orientation
        second_greys[members], second_details[members] = (
            second_greys[members][:, _build_orientation_indices(SIDE)[orientation]],
            second_details[members][:, _build_orientation_indices(DETAIL_SIDE)[orientation]],
        )
    first_details = unpack_detail_maps(first)
    score, detail = (
        _compute_correlation(first[:, : SIDE**2], second_greys),
        _compute_correlation(first_details, second_details),
    )
    lacks_detail = np.maximum(np.count_nonzero(first_details, 1), np.count_nonzero(second_details, 1)) < _MIN_DETAILS
    is_duplicate = (score > STRICT_CORRELATION) & (lacks_detail | (detail > STRICT_DETAIL_CORRELATION)) | (
        score > LOOSE_CORRELATION
    ) & (detail > LOOSE_DETAIL_CORRELATION)
    return score * is_duplicate


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the row-wise Pearson correlation. The sums are of small integers, so they are exact on any machine."""
    cell_count, first, second = first.shape[1], first.astype(np.float32), second.astype(np.float32)

    def compute_covariance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return cell_count * np.vecdot(x, y).astype(float) - x.sum(1).astype(float) * y.sum(1)

    return compute_covariance(first, second) / np.sqrt(
        compute_covariance(first, first) * compute_covariance(second, second)
    ).clip(1)


class DisjointSet:
    """A union-find structure over the integers below `count`."""

    def __init__(self, count: int) -> None:
        self._parent = list(range(count))
        self._size = [1] * count

    def find_root(self, member: int) -> int:
        parent = self._parent
        while parent[member] != member:
            parent[member] = parent[parent[member]]
            member = parent[member]
        return member

    def count_members(self, member: int) -> int:
        return self._size[self.find_root(member)]

    def merge_sets(self, first: int, second: int) -> bool:
        """Merge the sets of `first` and `second`, and return whether they were different sets."""
        first, second = self.find_root(first), self.find_root(second)
        if first != second:
            self._parent[second] = first
            self._size[first] += self._size[second]
        return first != second
