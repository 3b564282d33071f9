"""Quantized matrix products on ONNX Runtime, whose CPU kernels cover x86 and ARM. Each is one session."""

import mmap
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from ..threads import get_onnx_thread_count
from .base import LinearFunction

_CONTRIB_DOMAIN = "com.microsoft"
_OPSET_VERSIONS = {"": 21, _CONTRIB_DOMAIN: 1}
_IR_VERSION = 10
_INT8_ACTIVATIONS = 4  # the `accuracy_level` of MatMulNBits that quantizes each group of activations
# A mixture of experts has thousands of small matrices, whose thread pools would exceed the system's limit.
_MAX_THREADED_SESSIONS = 512
_MIN_LARGE_MATRIX_WEIGHTS = 2**22

_sessions: WeakSet[Any] = WeakSet()


def build_onnx_int4_matmul(values: Tensor, scales: Tensor) -> LinearFunction:
    """Return x -> x @ (scales * (values - 8)).T, for x [num_rows, in_features].

    values: uint8 [out_features, num_groups, group_size]. scales: [out_features, num_groups].
    """
    from onnx import helper  # deferred, because only quantized models need it

    out_features, num_groups, group_size = values.shape
    in_features = num_groups * group_size
    value_pairs = values.view(torch.int16)  # little-endian, so the first of a pair is the low byte
    packed_values = (value_pairs >> 4).bitwise_or_(value_pairs).byte()
    attributes: dict[str, Any] = {"K": in_features, "N": out_features, "bits": 4, "block_size": group_size}
    attributes["accuracy_level"] = _INT8_ACTIVATIONS
    node = helper.make_node(
        "MatMulNBits", ["x", "values", "scales"], ["y"], domain=_CONTRIB_DOMAIN, **attributes
    )
    if sys.platform != "linux":
        return _create_session([node], values.numel(), {"values": packed_values, "scales": scales.float()})

    # The session keeps `scales` even where its kernel has packed a copy, which wastes up to one bit per
    # weight. Release the pages, and restore them if the product shows that the kernel does read them.
    mapping = mmap.mmap(-1, scales.numel() * torch.float32.itemsize, flags=mmap.MAP_PRIVATE)
    shared_scales = torch.frombuffer(mapping, dtype=torch.float32).view(scales.shape).copy_(scales)
    matmul = _create_session([node], values.numel(), {"values": packed_values}, {"scales": shared_scales})
    probes = [torch.ones(num_rows, in_features) for num_rows in (1, 2)]  # one row has a kernel of its own
    expected_outputs = [matmul(probe) for probe in probes]
    mapping.madvise(mmap.MADV_DONTNEED)
    if not all(map(torch.equal, map(matmul, probes), expected_outputs)):
        shared_scales.copy_(scales)
    return matmul


def build_onnx_int8_matmul(weight: Tensor, scales: Tensor, levels: int) -> LinearFunction:
    """An `Int8Backend`."""
    from onnx import helper

    quantize_node = helper.make_node("QuantizeLinear", ["x", "x_scale", "x_zero_point"], ["quantized_x"])
    input_names = ["quantized_x", "weight", "x_scale", "scales", "x_zero_point"]
    matmul_node = helper.make_node("MatMulIntegerToFloat", input_names, ["y"], domain=_CONTRIB_DOMAIN)
    constants = {
        "weight": weight.T,
        "scales": scales,
        "x_scale": torch.tensor([1 / levels]),
        "x_zero_point": torch.tensor([levels], dtype=torch.uint8),
    }
    return _create_session([quantize_node, matmul_node], weight.numel(), constants)


def _create_session(
    nodes: Sequence[Any],
    num_weights: int,
    constants: Mapping[str, Tensor],
    shared_constants: Mapping[str, Tensor] = {},
) -> LinearFunction:
    """Return the graph `nodes`, from "x" to "y". It copies `constants`, and refers to `shared_constants`."""
    # By default, ONNX Runtime uploads usage events to Microsoft. It reads this variable on import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _select_thread_count(num_weights)
    # Each session has its own threads and arena, which must use no CPU or memory between its runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL

    arrays = {name: tensor.contiguous().numpy() for name, tensor in {**constants, **shared_constants}.items()}
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
    options.add_external_initializers(list(values), list(values.values()))
    shared_values = {name: values[name] for name in shared_constants}
    for name, value in shared_values.items():
        options.add_initializer(name, value)
    model = _serialize_model(nodes, arrays)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    _sessions.add(session)
    session.shared_values = shared_values  # must live as long as the session
    return lambda x: torch.from_numpy(session.run(["y"], {"x": x.detach().numpy()})[0])


def _select_thread_count(num_weights: int) -> int:
    if num_weights < _MIN_LARGE_MATRIX_WEIGHTS and len(_sessions) >= _MAX_THREADED_SESSIONS:
        return 1
    return get_onnx_thread_count()


def _serialize_model(nodes: Sequence[Any], arrays: Mapping[str, Any]) -> bytes:
    """Return a model that declares `arrays` as external data, so that it holds no copy of them."""
    from onnx import TensorProto, helper

    initializers = []
    for name, array in arrays.items():
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, data_type=data_type, dims=array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=name)
        initializers.append(tensor)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("x", "y"))
    graph = helper.make_graph(nodes, "linear", [x], [y], initializers)
    opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSET_VERSIONS.items()]
    model: bytes = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString()
    return model
