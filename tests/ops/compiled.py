"""Compile every kernel that a call would launch, for a GPU that need not be present."""

import contextlib
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type


@contextlib.contextmanager
def compile_launches(capability):
    """Yields the compiled kernels by name. No kernel runs, so its outputs stay uninitialized."""
    compiled = {}

    def compile_launch(kernel, *arguments, grid, warmup, num_warps=4, **keywords):
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
        constants = {parameter.name: values[parameter.name] for parameter in kernel.params if parameter.is_constexpr}
        signature = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, parameter in enumerate(kernel.params)
            if not (parameter.is_constexpr or parameter.do_not_specialize)
            and (value.data_ptr() if torch.is_tensor(value := values[parameter.name]) else value) % 16 == 0
        }
        source, target = ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32)
        compiled[kernel.__name__] = triton.compile(source, target, {"num_warps": num_warps})

    with mock.patch.object(JITFunction, "run", compile_launch):
        yield compiled
