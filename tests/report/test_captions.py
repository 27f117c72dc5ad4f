import itertools

import numpy as np

from yolobatch.imaging.drawing import draw_boxes
from yolobatch.report.captions import build_captions


def test_captions_stay_within_the_image_and_do_not_overlap():
    origins = np.random.default_rng(0).uniform(0, 260, (40, 2))
    captions = build_captions([("rolled-in_scale 0.55", "red", x, y, x + 20, y + 20) for x, y in origins], 280, 280, 10)
    spans = [
        ((caption["x"], caption["x"] + caption["width"]), (caption["y"], caption["y"] + caption["height"]))
        for caption in captions
    ]
    assert len(spans) > 15 and np.min(spans) >= 0 and np.max(spans) <= 280
    for first, second in itertools.combinations(spans, 2):
        assert any(a[1] <= b[0] or b[1] <= a[0] for a, b in zip(first, second, strict=True))


def test_a_second_caption_on_the_same_box_is_drawn_beside_the_first():
    box, (one_box_image, two_box_image) = np.array([[40, 40, 160, 160]]), np.zeros((2, 200, 200, 3), np.uint8)
    draw_boxes(one_box_image, box, np.array([0]), ["cat 0.9"])
    draw_boxes(two_box_image, box.repeat(2, axis=0), np.array([0, 1]), ["cat 0.9", "dog 0.8"])
    assert (one_box_image[:40] == two_box_image[:40]).all() and one_box_image[:40].any()
    assert two_box_image[42:54, 42:70].any() and not one_box_image[42:54, 42:70].any()
