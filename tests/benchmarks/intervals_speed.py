"""What the intervals add to scoring 5,000 images. python -m tests.benchmarks.intervals_speed"""

import timeit

from tests.evaluation.test_intervals import evaluate_at_coco_scale

if __name__ == "__main__":
    _, add_intervals = evaluate_at_coco_scale()
    print(f"{timeit.timeit(add_intervals, number=1):.1f} s")
