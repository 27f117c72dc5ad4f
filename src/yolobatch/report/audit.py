"""Renders audit.html: the findings of dataset validation, and the action taken for each."""

from typing import Any

import numpy as np

from yolobatch.data.records import SPLITS
from yolobatch.data.splitting.split import PendingDataset
from yolobatch.data.store.manifest import collect_training_instances
from yolobatch.data.store.publish import build_audit, group_findings_by_kind, summarize_findings
from yolobatch.imaging.drawing import COLOURS
from yolobatch.report.charts import Axis, build_size_axes, render_chart
from yolobatch.report.page import render_template, to_data_url

_MAX_SAMPLES, _MAX_DUPLICATE_PAIRS, _FINDINGS_PER_KIND, _THUMBNAIL_PX = 12, 6, 50, 320


def render_audit_page(dataset: PendingDataset) -> str:
    manifest = dataset.manifest
    counts, sizes, centres = {}, [], []
    for split in SPLITS:
        instances, image_sizes, _ = collect_training_instances(manifest.select_split(split))
        counts[split] = np.bincount(instances.class_id, minlength=len(manifest.classes)).tolist()
        top_left, bottom_right = np.hsplit(instances.xyxy, 2)
        sizes.append((bottom_right - top_left).astype(np.float32))
        centres.append(((top_left + bottom_right) / 2 / image_sizes).astype(np.float32))
    wh = np.concatenate(sizes)
    charts = [
        render_chart("Box sizes in the original images", *build_size_axes(wh, np.array([16])), density=wh)
        if len(wh)
        else "",
        render_chart("Box centres", Axis("x", 0, 1), Axis("y", 1, 0), density=np.concatenate(centres)),
    ]

    kinds = group_findings_by_kind(dataset.findings)
    index_by_path = {path: index for index, path in enumerate(dataset.source_paths)}
    pairs = [
        # A removed file is shown through its retained duplicate, which has the same bytes.
        (
            finding,
            [
                _build_sample_figure(dataset, index_by_path.get(path, index_by_path[finding.other]))
                for path in (finding.file, finding.other)
            ],
        )
        for findings in kinds.values()
        for finding in sorted(findings, key=lambda finding: finding.action.startswith("both"))[:_MAX_DUPLICATE_PAIRS]
        if finding.other in index_by_path
    ]
    # Records are sorted by digest, so the first ones are a pseudo-random sample.
    samples = [_build_sample_figure(dataset, index) for index in range(min(_MAX_SAMPLES, len(index_by_path)))]
    return render_template(
        "audit.html",
        audit=build_audit(dataset),
        counts=counts,
        charts=charts,
        samples=samples,
        pairs=pairs,
        by_kind=kinds,
        gist=summarize_findings,
        shown=_FINDINGS_PER_KIND,
    )


def _build_sample_figure(dataset: PendingDataset, index: int) -> dict[str, Any]:
    record = dataset.manifest.image_records[index]
    instances = record.instances.drop_ignored()[:300]
    boxes = [
        (dataset.manifest.classes[class_id], COLOURS[class_id % len(COLOURS)], *xyxy)
        for class_id, xyxy in zip(instances.class_id.tolist(), instances.xyxy.round(1).tolist(), strict=True)
    ]
    return {"entry": record, "url": to_data_url(dataset.get_original_file(index).read(), _THUMBNAIL_PX), "boxes": boxes}
