"""End-to-end ONNX export, equivalent to `predict`: resizing, padding, the network, confidence threshold and NMS.

A tiled model processes each pyramid level in one forward pass, whereas `predict` splits a very large one into tiles.
"""

import functools
from string import Template

import numpy as np
import onnx
import onnx.parser

from yolobatch.config.options import DEFAULT_CONF, DEFAULT_IOU
from yolobatch.data.store.tiling import LEVEL_STEP
from yolobatch.exporting.onnx_file import serialize_onnx_model
from yolobatch.exporting.source import ExportArtifact, ExportInput
from yolobatch.imaging.input_images import PADDING_VALUE
from yolobatch.inference.backends.runtimes import create_onnx_session
from yolobatch.inference.nms import CROSS_CLASS_IOU
from yolobatch.inference.thresholds import Thresholds
from yolobatch.inference.tiled_inference import SIZE_TOLERANCE
from yolobatch.models.weights.exports import INPUT_NAME, OUTPUT_NAME
from yolobatch.structures.detections import Detections
from yolobatch.tasks.task import ExportLayout

OPSET, IR_VERSION = 18, 8  # the first opset whose Resize supports antialiasing, as Pillow does
_NO_LIMIT = 1e30

# In ONNX's text syntax. Cast's types are 1 for float, 7 for int64 and 11 for double.
_SIGNATURE = """
yolobatch (
    uint8[height, width, 3] image, float[1] conf = {$conf}, float[1] iou = {$iou}, int64[1] max_det = {2147483647},
    bool[1] multi_label = {0}
) => (float[found, 4] boxes, float[found] scores, int64[found] class_ids)
<
    double fixed_side = {$fixed_side}, double tile_scale = {$tile_scale}, double centring = {$centring},
    double stride = {$stride}, float grey = {$grey}, int64[1] class_count = {$class_count},
    float zero = {0}, float half = {0.5}, float white = {255}, double one = {1}, float[2] off_on = {0, 1},
    int64[1] i0 = {0}, int64[1] i1 = {1}, int64[1] i2 = {2}, int64[1] i3 = {3}, int64[1] i4 = {4}, int64[1] i5 = {5},
    int64[1] last = {2147483647}, int64[1] flat = {-1}, int64 class_column = {1}, int64 box_column = {2},
    int64 first_class = {0}, int64 class_step = {1}, int64[3] class_axis_shape = {1, -1, 1},
    float[1] cross_class_iou = {$cross_class_iou}, int64[2] leading_axes = {0, 1},
    int64[2] image_axes = {2, 3}, int64[4] xyxy = {1, 0, 1, 0},
    float[4, 4] to_corners = {1, 0, 1, 0, 0, 1, 0, 1, -0.5, 0, 0.5, 0, 0, -0.5, 0, 0.5}
>
{ }
"""
_SCALE = """
    sides = Shape <end = 2> (image)
    size = Cast <to = 11> (sides)
    longest = ReduceMax (size)
    tiled_exact = Mul (longest, tile_scale)
    tiled_side = Round (tiled_exact)
    longer_side = Max (fixed_side, tiled_side)
    scale = Div (longer_side, longest)
    exact = Mul (size, scale)
    rounded = Round (exact)
    scaled_size = Max (rounded, one)
    scaled_sides = Cast <to = 7> (scaled_size)
    scaled_shape = Concat <axis = 0> (i1, scaled_sides, i3)
    batch = Unsqueeze (image, i0)
    scaled = Resize <mode = "linear", antialias = 1, exclude_outside = 1> (batch, "", "", scaled_shape)
    scaled_planes = Transpose <perm = [0, 3, 1, 2]> (scaled)
    planes = Cast <to = 1> (scaled_planes)
"""
_DOWNSAMPLE = """
    means = AveragePool <kernel_shape = [$step, $step], strides = [$step, $step], pads = [0, 0, $rest, $rest]> (finer)
    raised = Add (means, half)
    planes = Floor (raised)
"""
_PAD = f"""
    level_sides = Shape <start = 2> (planes)
    level_size = Cast <to = 11> (level_sides)
    cells = Div (level_size, stride)
    whole_cells = Ceil (cells)
    padded_size = Mul (whole_cells, stride)
    margin = Sub (padded_size, level_size)
    share = Mul (margin, centring)
    origin = Floor (share)
    margin_after = Sub (margin, origin)
    margins = Concat <axis = 0> (origin, margin_after)
    pads = Cast <to = 7> (margins)
    padded = Pad (planes, pads, grey, image_axes)
    {INPUT_NAME} = Div (padded, white)
"""
# Both templates define `centred` as cxcywh (1, boxes, 4) and `class_scores` as (1, classes, boxes).
_UNPACK_YOLOV5 = f"""
    centred = Slice ({OUTPUT_NAME}, i0, i4, i2)
    objectness = Slice ({OUTPUT_NAME}, i4, i5, i2)
    given_object = Slice ({OUTPUT_NAME}, i5, last, i2)
    by_box = Mul (objectness, given_object)
    class_scores = Transpose <perm = [0, 2, 1]> (by_box)
"""
# yolo26 predicts distances that can be negative, which gives a box a negative width or height.
_UNPACK_ULTRALYTICS = f"""
    coordinates = Slice ({OUTPUT_NAME}, i0, i4, i1)
    centred = Transpose <perm = [0, 2, 1]> (coordinates)
    box_sides = Slice ({OUTPUT_NAME}, i2, i4, i1)
    least_side = ReduceMin (box_sides, i1)
    inside_out = Less (least_side, zero)
    all_scores = Slice ({OUTPUT_NAME}, i4, last, i1)
    class_scores = Where (inside_out, zero, all_scores)
"""
_UNPACK_OUTPUT = {ExportLayout.YOLOV5: _UNPACK_YOLOV5, ExportLayout.ULTRALYTICS: _UNPACK_ULTRALYTICS}
_CLASS_NMS = """
    class_end = Squeeze (class_count)
    class_range = Range (first_class, class_end, class_step)
    class_axis = Reshape (class_range, class_axis_shape)
    best_class = ArgMax <axis = 1> (class_scores)
    is_best_class = Equal (class_axis, best_class)
    is_candidate = Or (is_best_class, multi_label)
    candidate_scores = Where (is_candidate, class_scores, zero)
    kept = NonMaxSuppression <center_point_box = 1> (centred, candidate_scores, last, iou, conf)
    kept_scores = GatherND (class_scores, kept)
    kept_classes = Gather <axis = 1> (kept, class_column)
    rows = Gather <axis = 1> (kept, box_column)
    all_boxes = Squeeze (centred, i0)
    kept_boxes = Gather (all_boxes, rows)
"""
# As in `inference.tiled_inference`: a pyramid level keeps the detections in its size range, and flags those that
# another level may duplicate.
_SIZE_FILTER = """
    kept_sides = Slice (kept_boxes, i2, i4, i1)
    longer = ReduceMax <keepdims = 0> (kept_sides, i1)
    least = Constant <value_float = $least> ()
    most = Constant <value_float = $most> ()
    own_size = Clip (longer, least, most)
    is_own = Equal (longer, own_size)
    surely_least = Constant <value_float = $surely_least> ()
    surely_most = Constant <value_float = $surely_most> ()
    sure_size = Clip (longer, surely_least, surely_most)
    is_sure = Equal (longer, sure_size)
    factor = Constant <value_float = $factor> ()
    enlarged = Mul (kept_boxes, factor)
    own_boxes = Compress <axis = 0> (enlarged, is_own)
    own_scores = Compress <axis = 0> (kept_scores, is_own)
    own_classes = Compress <axis = 0> (kept_classes, is_own)
    own_is_sure = Compress <axis = 0> (is_sure, is_own)
"""
_MERGE_LEVELS = """
    every_box = Concat <axis = 0> ($own_boxes)
    every_score = Concat <axis = 0> ($own_scores)
    every_class = Concat <axis = 0> ($own_classes)
    every_is_sure = Concat <axis = 0> ($own_is_sure)
    shared_scores = Where (every_is_sure, zero, every_score)
    is_of_class = OneHot <axis = 0> (every_class, class_count, off_on)
    by_class = Mul (is_of_class, shared_scores)
    batch_of_boxes = Unsqueeze (every_box, i0)
    batch_of_scores = Unsqueeze (by_class, i0)
    survivors = NonMaxSuppression <center_point_box = 1> (batch_of_boxes, batch_of_scores, last, iou, conf)
    shared_rows = Gather <axis = 1> (survivors, box_column)
    sure_places = NonZero (every_is_sure)
    sure_rows = Reshape (sure_places, flat)
    joined_rows = Concat <axis = 0> (sure_rows, shared_rows)
    joined_boxes = Gather (every_box, joined_rows)
    joined_scores = Gather (every_score, joined_rows)
    joined_classes = Gather (every_class, joined_rows)
"""
_CLIP = """
    corners = MatMul (${found}_boxes, to_corners)
    corners_64 = Cast <to = 11> (corners)
    offsets = Gather (origin, xyxy)
    unpadded = Sub (corners_64, offsets)
    gain = Div (size, scaled_size)
    gains = Gather (gain, xyxy)
    unscaled = Mul (unpadded, gains)
    limits = Gather (size, xyxy)
    inside = Min (unscaled, limits)
    inside_32 = Cast <to = 1> (inside)
    clipped = Max (inside_32, zero)
"""
# As in `apply_cross_class_nms`. With `multi_label`, this NMS selects no box, and all boxes are kept instead.
_CROSS_CLASS_NMS = """
    clipped_low = Slice (clipped, i0, i2, i1)
    clipped_high = Slice (clipped, i2, i4, i1)
    clipped_sides = Sub (clipped_high, clipped_low)
    min_side = ReduceMin <keepdims = 0> (clipped_sides, i1)
    has_area = Greater (min_side, zero)
    visible_scores = Where (has_area, ${found}_scores, zero)
    agnostic_scores = Unsqueeze (visible_scores, leading_axes)
    agnostic_boxes = Unsqueeze (clipped, i0)
    agnostic_iou = Max (iou, cross_class_iou)
    agnostic_limit = Where (multi_label, i0, max_det)
    distinct = NonMaxSuppression (agnostic_boxes, agnostic_scores, agnostic_limit, agnostic_iou, conf)
    distinct_rows = Gather <axis = 1> (distinct, box_column)
    found_count = Shape (${found}_scores)
    is_taken = Expand (multi_label, found_count)
    taken_indices = NonZero (is_taken)
    taken_rows = Reshape (taken_indices, flat)
    final_rows = Concat <axis = 0> (distinct_rows, taken_rows)
    final_scores = Gather (${found}_scores, final_rows)
    final_count = Shape (final_scores)
    count = Min (final_count, max_det)
    scores, order = TopK (final_scores, count)
    output_rows = Gather (final_rows, order)
    class_ids = Gather (${found}_classes, output_rows)
    boxes = Gather (clipped, output_rows)
"""


def to_nms_onnx(export_input: ExportInput) -> ExportArtifact:
    """Export the end-to-end model.

    The input `image` is uint8 RGB (height, width, 3) of any size. The outputs are `boxes` (xyxy in the image's pixels),
    `scores` and `class_ids`.
    """
    network, classes = export_input.trace_onnx(OPSET, dynamic=True), export_input.weights.classes
    model = onnx.helper.make_model(
        _build_end_to_end_graph(export_input, network.graph),
        producer_name=network.producer_name,
        opset_imports=network.opset_import,
    )
    data = serialize_onnx_model(export_input, model, export_input.find_graph_layout(network), IR_VERSION)
    get_session = functools.cache(lambda: create_onnx_session(data, export_input.cores))
    get_network_session = functools.cache(lambda: create_onnx_session(network.SerializeToString(), export_input.cores))

    def run_inference(image: np.ndarray) -> np.ndarray:
        return export_input.task.convert_export_output(get_network_session().run(None, {INPUT_NAME: image})[0][0])

    def detect(pixels: np.ndarray, thresholds: Thresholds) -> Detections:
        conf, iou = np.array([[thresholds.confidence], [thresholds.iou]], np.float32)
        multi_label = np.array([thresholds.multi_label])
        outputs = get_session().run(None, {"image": pixels, "conf": conf, "iou": iou, "multi_label": multi_label})
        boxes, scores, class_ids = (output[: thresholds.get_max_detections(outputs[1])] for output in outputs)
        return Detections(boxes.astype(float), scores.astype(float), class_ids, [classes[i] for i in class_ids])

    return ExportArtifact({"": data}, run_inference, needs_square_input=False, detect=detect)


def _build_end_to_end_graph(export_input: ExportInput, network: onnx.GraphProto) -> onnx.GraphProto:
    weights, tiling = export_input.weights, export_input.weights.tiling
    signature = Template(_SIGNATURE).substitute(
        conf=DEFAULT_CONF,
        iou=DEFAULT_IOU,
        cross_class_iou=CROSS_CLASS_IOU,
        fixed_side=1 if tiling else export_input.options.img_size,
        tile_scale=tiling.scale if tiling else 0,
        centring=0 if tiling else 0.5,
        stride=export_input.detector.stride,
        grey=PADDING_VALUE,
        class_count=len(weights.classes),
    )
    graph, level_count = onnx.parser.parse_graph(signature), tiling.levels if tiling else 1
    prefixes = ["", *(f"level{level}_" for level in range(1, level_count))]
    for level, prefix in enumerate(prefixes):
        preprocessing_nodes = (
            _parse_nodes(_DOWNSAMPLE, step=LEVEL_STEP, rest=LEVEL_STEP - 1) if level else _parse_nodes(_SCALE)
        )
        postprocessing_nodes = _parse_nodes(_UNPACK_OUTPUT[export_input.task.export_layout] + _CLASS_NMS)
        if tiling and level_count > 1:
            postprocessing_nodes += _build_size_filter(level, level_count, tiling.max_object_px)
        nodes = [*preprocessing_nodes, *_parse_nodes(_PAD), *network.node, *postprocessing_nodes]
        names = {name: prefix + name for node in nodes for name in node.output}
        names["finer"] = f"{prefixes[level - 1]}planes"
        for node in nodes:  # each level duplicates the network's nodes, but all levels share its weights
            graph.node.append(node)
            copied_node = graph.node[-1]
            copied_node.name, copied_node.output[:] = "", [names[name] for name in node.output]
            copied_node.input[:] = [names.get(name, name) for name in node.input]
    if level_count > 1:
        tensor_names = ("own_boxes", "own_scores", "own_classes", "own_is_sure")
        graph.node.extend(
            _parse_nodes(
                _MERGE_LEVELS,
                **{tensor_name: ", ".join(prefix + tensor_name for prefix in prefixes) for tensor_name in tensor_names},
            )
        )
    graph.node.extend(_parse_nodes(_CLIP + _CROSS_CLASS_NMS, found="joined" if level_count > 1 else "kept"))
    used_names = {name for node in graph.node for name in node.input}
    constants = [tensor for tensor in (*graph.initializer, *network.initializer) if tensor.name in used_names]
    return onnx.helper.make_graph(graph.node, graph.name, graph.input, graph.output, constants)


def _build_size_filter(level: int, level_count: int, max_object_px: float) -> list[onnx.NodeProto]:
    min_size = max_object_px / LEVEL_STEP if level else 0.0
    max_size = max_object_px if level < level_count - 1 else _NO_LIMIT
    return _parse_nodes(
        _SIZE_FILTER,
        least=min_size / SIZE_TOLERANCE,
        most=max_size * SIZE_TOLERANCE,
        surely_least=min_size * SIZE_TOLERANCE**2,
        surely_most=max_size / SIZE_TOLERANCE**2,
        factor=float(LEVEL_STEP**level),
    )


def _parse_nodes(text: str, **values: object) -> list[onnx.NodeProto]:
    return list(onnx.parser.parse_graph(f"part () => () {{ {Template(text).substitute(values)} }}").node)
