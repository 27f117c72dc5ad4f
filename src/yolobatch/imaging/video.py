"""Reading videos."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from yolobatch.storage import Location


@contextmanager
def open_video(file: Location) -> Iterator[cv2.VideoCapture]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        video = cv2.VideoCapture(str(file.fetch_local_file(Path(temporary_directory))))
        try:
            yield video
        finally:
            video.release()


def read_frames(video: cv2.VideoCapture) -> Iterator[np.ndarray]:
    """Yield the frames of `video` in BGR channel order."""
    while (result := video.read())[0]:
        yield result[1]
