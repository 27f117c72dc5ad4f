"""Reading upstream YOLOv5 and Ultralytics `.pt` files without executing their code, and without torch.

Such a file is a zip archive of one pickle and the tensor data. Every class that the pickle names is replaced by a stub,
so the file cannot cause an import or a call.
"""

import functools
import io
import itertools
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from yolobatch.models.size import MAX_PARAMETERS

MAX_UNPACKED_BYTES = 4 << 30
MAX_PICKLE_BYTES = 16 << 20  # without the tensors; yolov5x6 with its optimizer has under 1 MB
MAX_MODULES = 100_000

_DTYPES = {"Half": "<f2", "Float": "<f4", "Double": "<f8", "Long": "<i8", "Int": "<i4", "Bool": "?", "Byte": "u1"}
# The globals that YOLO trainers are known to pickle: layers, options and metrics. Any other means another file type.
_ALLOWED_GLOBALS = re.compile(
    r"(yolov5\.)?(models|utils)\..*|ultralytics\.(yolo\.)?(nn|utils)\..*|torch\.nn\.modules\..*|torch\.(Size|device)"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))|pathlib(\._local)?\.\w*Path"
    r"|argparse\.Namespace|_codecs\.encode|(__builtin__|builtins)\.set|dill\._dill\._create_array"
)


class PickleStub:
    """A placeholder for any pickled object, which stores its attributes."""

    def __init__(self, *_arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.__dict__.update(state)


def _rebuild_tensor(
    storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
) -> np.ndarray:
    # The constructor checks that the view lies within the buffer.
    size = storage.itemsize
    view = np.ndarray(shape, storage.dtype, storage, offset * size, [stride * size for stride in strides])
    if view.nbytes > MAX_UNPACKED_BYTES:
        raise pickle.UnpicklingError("a tensor is larger than any model's")
    return view


def _make_stub_class(name: str) -> type:
    return type(name, (PickleStub,), {})


class _RestrictedUnpickler(pickle._Unpickler):
    """Based on the pure-Python unpickler, because the C one allocates gigabytes for a single corrupt index."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        if sum(info.file_size for info in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise pickle.UnpicklingError(f"it unpacks to more than {MAX_UNPACKED_BYTES >> 30} GB")
        self._root_directory = archive.namelist()[0].partition("/")[0]
        self._read_member = functools.cache(archive.read)  # many tensors may share one storage
        pickled = archive.getinfo(f"{self._root_directory}/data.pkl")
        if pickled.file_size > MAX_PICKLE_BYTES:
            raise pickle.UnpicklingError(f"its pickle is over the limit of {MAX_PICKLE_BYTES >> 20} MB")
        super().__init__(io.BytesIO(archive.read(pickled)))

    def find_class(self, module: str, name: str) -> Any:
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch._utils._rebuild_tensor_v2":
                return lambda *arguments: _rebuild_tensor(*arguments)
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
            case "dill._dill._load_type":  # how dill, which Ultralytics 8.0 to 8.2 used, names a built-in type
                return lambda name: _make_stub_class(name)
            case _ if module == "torch" and name.removesuffix("Storage") in _DTYPES:
                return _DTYPES[name.removesuffix("Storage")]
            case dotted if _ALLOWED_GLOBALS.fullmatch(dotted):
                return _make_stub_class(name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is refused")

    def persistent_load(self, pid: Any) -> np.ndarray:
        _, dtype, key, *_ = pid
        return np.frombuffer(self._read_member(f"{self._root_directory}/data/{key:s}"), dtype)


def read_pickled_model(data: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the model's attributes, such as `yaml` and `names`, and its tensors by name, with floats as float32."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        checkpoint = _RestrictedUnpickler(archive).load()
    model = (checkpoint.get("ema") or checkpoint.get("model")) if isinstance(checkpoint, dict) else checkpoint
    if not isinstance(model, PickleStub) or not hasattr(model, "yaml"):
        raise pickle.UnpicklingError("it holds no YOLO model")
    # A module may be referenced many times, and one stored value may be broadcast to a whole tensor.
    modules = list(itertools.islice(_walk_modules(model), MAX_MODULES + 1))
    if len(modules) > MAX_MODULES:
        raise pickle.UnpicklingError(f"it is over the limit of {MAX_MODULES:,} layers")
    views = {
        prefix + name: view
        for prefix, module in modules
        for name, view in {**module._parameters, **module._buffers}.items()
        if view is not None
    }
    if sum(view.size for view in views.values()) > MAX_PARAMETERS:
        raise pickle.UnpicklingError(f"it is over the limit of {MAX_PARAMETERS:,} parameters")
    tensors = {name: view.astype(np.float32 if view.dtype.kind == "f" else view.dtype) for name, view in views.items()}
    return vars(model), tensors


def _walk_modules(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk_modules(child, f"{prefix}{name:.100s}.")
