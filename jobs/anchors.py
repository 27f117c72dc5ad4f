from yolobatch.cli.step import main
from yolobatch.config.options import AnchorOptions
from yolobatch.data.store.tiling import choose_tiling, compute_training_box_sizes
from yolobatch.models.anchors.files import format_anchors_txt, parse_anchors
from yolobatch.models.anchors.selection import build_anchor_free_record, choose_anchors, format_anchor_summary
from yolobatch.models.weights.inputs import read_staged_file, resolve_model_spec
from yolobatch.pipeline.job import Job
from yolobatch.report.anchors import render_anchors_svg
from yolobatch.runtime.console import log
from yolobatch.workspace.layout import write_json


def run(job: Job[AnchorOptions]) -> None:
    """Fit anchors to the training boxes, and write the model YAML."""
    options, workspace = job.options, job.workspace
    manifest = job.dataset.load_manifest(options.single_cls)
    manifest.require_boxes("train")
    tiling, reason = choose_tiling(manifest, options)
    if tiling:
        log.info(f"Training on {tiling.format_summary()}: {reason}.")
    elif reason:
        log.warning(f"Training on whole images, though {reason}.")
    box_sizes, tiling_fields = (
        compute_training_box_sizes(manifest, options.img_size, tiling),
        {"tiling": tiling, "tiling_reason": reason},
    )
    spec = resolve_model_spec(options, workspace)
    if not spec.task.uses_anchors:
        record = build_anchor_free_record(options)
        (workspace.run / "model.yaml").write(spec.replace_head(len(manifest.classes), spec.anchors_px).to_yaml())
        write_json(workspace.run / "anchors.json", record | tiling_fields)
        for name in ("anchors.txt", "anchors.svg"):
            (workspace.run / name).remove()
        log.info(f"No anchors to fit: {record['reason']}.")
        return
    file = read_staged_file(options, workspace, "anchors")
    user_anchors = None if file is None else parse_anchors(file, options.anchors)
    choice = choose_anchors(box_sizes, spec.anchors_px, user_anchors, options)

    (workspace.run / "model.yaml").write(spec.replace_head(len(manifest.classes), choice.anchors).to_yaml())
    write_json(workspace.run / "anchors.json", choice.record | tiling_fields)
    (workspace.run / "anchors.txt").write(format_anchors_txt(choice.record["anchors"], choice.record["mean_iou"]))
    (workspace.run / "anchors.svg").write(render_anchors_svg(box_sizes, choice.record))
    log.info(format_anchor_summary(choice.record))


if __name__ == "__main__":
    main("anchors", run)
