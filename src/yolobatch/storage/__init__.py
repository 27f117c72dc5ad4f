"""Files on disk or behind any fsspec URL. The only package that uses fsspec."""

from yolobatch.storage.location import FileCopy, Location, Stat, compute_digest
from yolobatch.storage.remote import apply_storage_options

__all__ = ["FileCopy", "Location", "Stat", "apply_storage_options", "compute_digest"]
