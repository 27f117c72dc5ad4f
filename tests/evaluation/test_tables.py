import pickle

import numpy as np

from yolobatch.structures.detections import Detections
from yolobatch.structures.tables import DetectionTable

DETECTIONS = Detections(np.array([[1, 2, 4.0004, 8], [0, 0, 9, 9]]), np.array([0.9, 0.1234567]), np.array([2, 0]), [])


def test_the_stored_layout_is_seven_float64_per_detection():
    expected = np.array([[5, 1, 2, 3, 6, 0.9, 2], [5, 0, 0, 9, 9, 0.123457, 0]], "<f8").tobytes()
    assert DETECTIONS.to_table(5).to_bytes() == expected
    table = pickle.loads(pickle.dumps(DetectionTable.from_bytes(expected)))  # as between ranks
    assert (table.image_id.tolist(), table.class_id.tolist(), table.area.tolist()) == ([5, 5], [2, 0], [18, 81])


def test_mapping_classes_drops_unmatched_ones_and_keeps_the_original():
    table = DETECTIONS.to_table(1)
    mapped = table.map_classes(np.array([-1, 0, 1]))
    assert (mapped.class_id.tolist(), mapped.score.tolist()) == ([1], [0.9])
    assert table.class_id.tolist() == [2, 0]
