"""Checks and times ONNX Runtime's WebGPU softmax or attention on one shape."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import onnxruntime_ep_webgpu as webgpu
from onnx import helper, numpy_helper

from ...peer import Timing, Unsupported
from .harness import median_ms, report
from .problem import Array, Problem, WrongResult

DTYPES = {"f32": np.float32, "f16": np.float16}


def _model(problem: Problem, inputs: Sequence[Array]) -> bytes:
    """The inputs are constants, which stay on the device. So does the result.

    Only the entries asked for come back, and waiting for one is waiting for the device.
    """
    if problem.operation == "softmax":
        constants = {"scores": inputs[0]}
        node = helper.make_node("Softmax", ["scores"], ["out"])
    else:
        q, k, v = inputs
        batch, heads, queries, _ = q.shape
        constants = {"q": q.swapaxes(1, 2).reshape(batch, queries, -1), "k": k, "v": v}
        options = {"num_heads": heads, "unidirectional": int(problem.is_plain_causal)}
        node = helper.make_node(
            "MultiHeadAttention", list(constants), ["out"], domain="com.microsoft", **options
        )
    if sum(array.nbytes for array in inputs) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise Unsupported("the inputs are too large for one ONNX model")
    constants["flat_shape"] = np.array([-1], np.int64)
    dtype = helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
    graph = helper.make_graph(
        [
            node,
            helper.make_node("Reshape", ["out", "flat_shape"], ["flat"]),
            helper.make_node("Gather", ["flat", "at"], ["entries"]),
        ],
        problem.operation,
        [helper.make_tensor_value_info("at", onnx.TensorProto.INT32, ["count"])],
        [helper.make_tensor_value_info("entries", dtype, ["count"])],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def _session(model: bytes) -> Any:
    onnxruntime.register_execution_provider_library("webgpu", webgpu.get_library_path())
    devices = [d for d in onnxruntime.get_ep_devices() if d.ep_name == webgpu.get_ep_name()]
    if not devices:
        raise Unsupported("it finds no WebGPU device")
    options = onnxruntime.SessionOptions()
    # The optimiser would compute the whole result once, when it folds constants.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(devices[:1], {})
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


def _check(problem: Problem, inputs: Sequence[Array], session: Any) -> None:
    _, heads, queries, width = inputs[0].shape
    samples = list(problem.samples(inputs))
    # Attention comes back as [batch, query, head].
    steps = (queries, 1) if problem.operation == "softmax" else (1, heads)
    rows = np.array([np.dot(index, (heads * queries, *steps)) for index, _, _ in samples])
    at = (rows[:, None] * width + np.arange(width)).astype(np.int32)
    (entries,) = session.run(None, {"at": at.ravel()})
    for (index, expected, _), found in zip(samples, entries.reshape(at.shape)):
        problem.check(f"row {index}", found, expected)


def _measure(problem: Problem) -> Timing:
    if problem.dtype not in DTYPES:
        raise Unsupported(f"no {problem.dtype} on WebGPU")
    if problem.hides_keys and not (problem.operation == "attention" and problem.is_plain_causal):
        raise Unsupported("it is run with no mask or a plain causal one only")
    inputs = [array.astype(DTYPES[problem.dtype], copy=False) for array in problem.inputs()]
    session = _session(_model(problem, inputs))
    try:
        _check(problem, inputs, session)
    except WrongResult as wrong:
        # Its fused prefill is known to be wrong on some drivers, lavapipe among them.
        if problem.operation == "attention":
            raise Unsupported(f"its attention is wrong on this adapter: {wrong}") from None
        raise
    first = {"at": np.zeros(1, np.int32)}
    ms = median_ms(lambda: session.run(None, first))
    return Timing(ms, "includes reading one number back; it picks its own adapter")


if __name__ == "__main__":
    sys.exit(report(lambda: _measure(Problem.parse(sys.argv[1:]))))
