"""File names that stay distinct, also where the file system ignores case and Unicode normalization."""

from yolobatch.data.formats.pairing import fold_case
from yolobatch.storage import compute_digest


def reserve_hashed_stem(stem: str, key: str, used_stems: set[str]) -> str:
    """Return `stem` with a digest of `key` appended, and add it to `used_stems`, which holds folded stems.

    A source file may have that name already, such as an earlier output. The digest is then hashed again.
    """
    key = compute_digest(key.encode())
    while fold_case(hashed_stem := f"{stem}-{key[:10]}") in used_stems:
        key = compute_digest(key.encode())
    used_stems.add(fold_case(hashed_stem))
    return hashed_stem
