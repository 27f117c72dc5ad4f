"""ONNX Runtime and OpenVINO, imported with telemetry disabled."""

import functools
import importlib
import os
import sys
from typing import Any, NamedTuple

from yolobatch.errors import UserError

# Both send telemetry by default, starting at import. They read these variables again later, so they must stay set.
_TELEMETRY_OFF = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}


class ThreadConfig(NamedTuple):
    callers: int  # the number of threads that run the network concurrently
    cores: int  # the total for all callers


def import_runtime(package: str) -> Any:
    os.environ.update(_TELEMETRY_OFF)
    # Older releases of openvino_telemetry may ignore the variable. If its import fails, OpenVINO uses a stub.
    block_telemetry = package == "openvino" and not {package, "openvino_telemetry"} & sys.modules.keys()
    try:
        if block_telemetry:
            sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise UserError(f"This model needs the package {error.name}, which is not installed.") from None
    finally:
        if block_telemetry:
            sys.modules.pop("openvino_telemetry", None)


@functools.cache
def get_openvino_core() -> Any:
    """Return the process-wide OpenVINO `Core`.

    Each `Core` installs an alternate signal stack, and restores the previous one when it is freed. If two are freed in
    creation order, the restored stack is already deallocated, and the next signal causes a segfault.
    """
    return import_runtime("openvino").Core()


def create_onnx_session(model: bytes, cores: int) -> Any:
    onnxruntime = import_runtime("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = cores, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # otherwise threads spin between calls
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
