"""Translates a JAX function's jaxpr into ONNX nodes, so that no network has to be written a second time.

It covers the primitives of the built-in networks, of decoding, and of the common Linen layers in a custom trunk.
Equations that do not depend on the input are constant-folded. The batch size may be symbolic.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from onnx import helper

from yolo_jax.errors import UserError
from yolo_jax.export.onnx_graph import GraphBuilder

Value = str | np.ndarray  # The name of a tensor in the graph, or a constant.
Shape = Sequence[Any]  # Of ints and symbolic dimensions.

ELEMENTWISE_OPERATORS = {
    "add": "Add", "add_any": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "max": "Max", "min": "Min", "neg": "Neg",
    "abs": "Abs", "exp": "Exp", "log": "Log", "erf": "Erf", "tanh": "Tanh", "logistic": "Sigmoid", "sqrt": "Sqrt",
    "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual", "stop_gradient": "Identity",
    "copy": "Identity",
}  # fmt: skip
CALL_JAXPR_PARAMS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}  # The parameter that holds the called jaxpr.
SOFTMAX_FUNCTION_NAME = "apply_attention_softmax"  # In ops/fast/attention.py.
NHWC_TO_NCHW = (0, 3, 1, 2)
NCHW_TO_NHWC = (0, 2, 3, 1)
END_OF_AXIS = 2**31 - 1  # Slice clamps its end index.


def translate_function(
    graph: GraphBuilder, function: Callable[[jax.Array], Any], input_shape: jax.ShapeDtypeStruct, input_name: str
) -> list[Value]:
    """Adds the nodes that compute `function` to `graph`.

    Args:
      graph: the graph to extend.
      function: a JAX function of one array.
      input_shape: that array's shape and dtype. Only its first dimension may be symbolic.
      input_name: the tensor of `graph` that is the argument.

    Returns:
      The flattened outputs of `function`.

    Raises:
      UserError: if `function` uses a primitive, or a form of one, that has no translation.
    """
    translator = _JaxprTranslator(graph, input_name, batch_size=input_shape.shape[0])
    return translator.translate_jaxpr(jax.make_jaxpr(function)(input_shape), [input_name])


class _JaxprTranslator:
    def __init__(self, graph: GraphBuilder, input_name: str, batch_size: Any) -> None:
        self._graph = graph
        self._input_name = input_name
        self._batch_size = batch_size

    def translate_jaxpr(self, closed_jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = closed_jaxpr.jaxpr
        values: dict[Any, Value] = dict(zip(jaxpr.constvars, map(np.asarray, closed_jaxpr.consts), strict=True))
        values |= zip(jaxpr.invars, inputs, strict=True)

        def get_value(atom: Any) -> Value:
            return values[atom] if isinstance(atom, core.Var) else np.asarray(atom.val, atom.aval.dtype)

        for equation in jaxpr.eqns:
            outputs = self._translate_equation(equation, [get_value(atom) for atom in equation.invars])
            values |= zip(equation.outvars, outputs, strict=True)
        return [get_value(atom) for atom in jaxpr.outvars]

    def _translate_equation(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name = equation.primitive.name
        params = equation.params
        if name == "jit" and params["name"] == SOFTMAX_FUNCTION_NAME and _is_tensor(inputs[0]):
            return [self._graph.add("Softmax", inputs[0], axis=equation.outvars[0].aval.ndim - 1)]
        if name in CALL_JAXPR_PARAMS:
            return self.translate_jaxpr(params[CALL_JAXPR_PARAMS[name]], inputs)
        if name == "platform_index":  # Selects the default branch, not the CPU's: ONNX runtimes have their own kernels.
            return [np.asarray(list(params["platforms"]).index(None), np.int32)]
        if name == "cond" and not _is_tensor(inputs[0]):
            return self.translate_jaxpr(params["branches"][int(inputs[0])], inputs[1:])
        if name == "broadcast_in_dim":
            input_shape = equation.invars[0].aval.shape
            return [self._add_broadcast(inputs[0], input_shape, params["shape"], params["broadcast_dimensions"])]
        if not any(map(_is_tensor, inputs)):
            result = equation.primitive.bind(*inputs, **params)
            return [np.asarray(array) for array in (result if equation.primitive.multiple_results else [result])]
        return [self._add_primitive(equation, inputs)]

    def _add_primitive(self, equation: Any, inputs: list[Value]) -> Value:
        """Translates a primitive that has one output and at least one input that is not constant."""
        add = self._graph.add
        name = equation.primitive.name
        params = equation.params
        input_shapes = [atom.aval.shape for atom in equation.invars]
        output = equation.outvars[0].aval
        x = inputs[0]
        if name in ELEMENTWISE_OPERATORS:
            return self._add_elementwise(ELEMENTWISE_OPERATORS[name], inputs, input_shapes, output.shape)
        match name:
            case "dot_general":
                return self._add_dot_general(inputs, input_shapes, params["dimension_numbers"], output.shape)
            case "conv_general_dilated" if _is_plain_convolution(params):
                return self._add_convolution(x, inputs[1], params)
            case "reduce_window_max" | "reduce_window_sum" if _is_spatial_pooling(params):
                return self._add_pooling(x, params, is_max=name == "reduce_window_max")
            case "reduce_max":
                return add("ReduceMax", x, axes=params["axes"], keepdims=0)
            case "reduce_sum":
                return add("ReduceSum", x, params["axes"], keepdims=0, noop_with_empty_axes=int(not params["axes"]))
            case "reshape" | "squeeze" if params.get("dimensions") is None or name == "squeeze":
                return self._add_reshape(x, output.shape)
            case "transpose":
                return add("Transpose", x, perm=params["permutation"])
            case "concatenate":
                return add("Concat", *inputs, axis=params["dimension"])
            case "slice":
                limits = _replace_symbolic_dims(params["limit_indices"], END_OF_AXIS)
                strides = params["strides"] or [1] * output.ndim
                return add("Slice", x, params["start_indices"], limits, list(range(output.ndim)), strides)
            case "gather" if not _is_tensor(inputs[1]):
                return self._add_gather(x, np.asarray(inputs[1]), params, input_shapes[0], output.shape)
            case "pad" if not any(interior for _, _, interior in params["padding_config"]):
                before, after, _ = zip(*params["padding_config"], strict=True)
                return add("Pad", x, before + after, inputs[1])
            case "convert_element_type":
                return add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(output.dtype)))
            case "select_n" if equation.invars[0].aval.dtype == bool:
                return self._add_where(x, inputs[2], inputs[1])
            case "square" | "integer_pow":
                return add("Pow", x, np.float32(params.get("y", 2)))
            case "rsqrt":
                return add("Reciprocal", add("Sqrt", x))
        raise _create_unsupported_error(name)

    def _add_elementwise(self, operator: str, inputs: list[Value], input_shapes: list[Shape], shape: Shape) -> str:
        # ONNX broadcasts implicitly, so a bias is stored once and not once per pixel.
        operands = [_remove_broadcasting(value) for value in inputs]
        result = self._graph.add(operator, *operands)
        has_full_size_operand = any(
            operand is value and input_shape == shape
            for operand, value, input_shape in zip(operands, inputs, input_shapes, strict=True)
        )
        return result if has_full_size_operand else self._add_expand(result, shape)

    def _add_where(self, condition: Value, if_true: Value, if_false: Value) -> str:
        """Translates `where(x > 0, x, slope * x)` as an activation, which runtimes fuse into a convolution."""
        graph = self._graph
        match graph.get_operands(condition, "Greater"), if_true, graph.get_operands(if_false, "Mul"):
            case (str(x), np.ndarray(shape=()) as threshold), str(y), (np.ndarray(shape=()) as slope, str(z)) if (
                x == y == z and threshold == 0
            ):
                return graph.add("LeakyRelu", x, alpha=float(slope)) if slope else graph.add("Relu", x)
        return graph.add("Where", condition, if_true, if_false)

    def _add_broadcast(self, x: Value, input_shape: Shape, shape: Shape, broadcast_dimensions: Sequence[int]) -> Value:
        sizes_by_axis = dict(zip(broadcast_dimensions, input_shape, strict=True))
        aligned_shape = [sizes_by_axis.get(axis, 1) for axis in range(len(shape))]
        if isinstance(x, str):
            aligned = self._add_reshape(x, aligned_shape)
            return aligned if aligned_shape == list(shape) else self._add_expand(aligned, shape)
        if _is_symbolic(shape):
            return self._add_expand(_remove_broadcasting(x.reshape(aligned_shape)), shape)
        return np.broadcast_to(x.reshape(aligned_shape), shape)

    def _add_reshape(self, x: Value, shape: Shape) -> str:
        return self._graph.add("Reshape", x, _replace_symbolic_dims(shape, -1))

    def _add_expand(self, x: Value, shape: Shape) -> str:
        add = self._graph.add
        if not _is_symbolic(shape):
            return add("Expand", x, list(shape))
        # Every symbolic dimension is a multiple of the batch size.
        batch_size = add("Shape", self._input_name, end=1)
        sizes = [
            add("Mul", batch_size, int(size // self._batch_size)) if jax.export.is_symbolic_dim(size) else [size]
            for size in shape
        ]
        return add("Expand", x, add("Concat", *sizes, axis=0))

    def _add_transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        return self._graph.add("Transpose", x, perm=permutation) if isinstance(x, str) else x.transpose(permutation)

    def _add_convolution(self, x: Value, kernel: Value, params: dict[str, Any]) -> Value:
        input_axes, kernel_axes, output_axes = params["dimension_numbers"]  # Each is a permutation to ONNX's layout.
        result = self._graph.add(
            "Conv",
            self._add_transpose(x, input_axes),
            self._add_transpose(kernel, kernel_axes),
            pads=_convert_padding(params["padding"]),
            strides=params["window_strides"],
            dilations=params["rhs_dilation"],
            group=params["feature_group_count"],
        )
        return self._add_transpose(result, np.argsort(output_axes).tolist())

    def _add_pooling(self, x: Value, params: dict[str, Any], is_max: bool) -> Value:
        add = self._graph.add
        window_shape = params["window_dimensions"][1:3]
        attributes = {
            "kernel_shape": window_shape,
            "strides": params["window_strides"][1:3],
            "pads": _convert_padding(params["padding"][1:3]),
        }
        x = self._add_transpose(x, NHWC_TO_NCHW)
        if is_max:
            result = add("MaxPool", x, **attributes)
        else:
            average = add("AveragePool", x, count_include_pad=1, **attributes)
            result = add("Mul", average, np.float32(math.prod(window_shape)))
        return self._add_transpose(result, NCHW_TO_NHWC)

    def _add_gather(
        self, x: Value, indices: np.ndarray, params: dict[str, Any], input_shape: Shape, shape: Shape
    ) -> Value:
        """Translates a gather whose start indices are the Cartesian product of one list per axis, as a Gather on each.

        That covers indexing one axis with a constant array, and a strided slice of an array with a symbolic dimension.
        """
        start_indices = indices.reshape(-1, indices.shape[-1]).T
        axis_starts = [np.unique(starts) for starts in start_indices] if len(start_indices) > 1 else start_indices
        product = np.stack(np.meshgrid(*axis_starts, indexing="ij")).reshape(len(axis_starts), -1)
        if not np.array_equal(start_indices, product):
            raise _create_unsupported_error("gather")
        gathered_shape = list(input_shape)
        for axis, starts in zip(params["dimension_numbers"].start_index_map, axis_starts, strict=True):
            slice_size = params["slice_sizes"][axis]
            if not jax.export.is_symbolic_dim(slice_size):
                axis_indices = (starts[:, None] + np.arange(slice_size)).ravel().tolist()
                x = self._graph.add("Gather", x, axis_indices, axis=axis)
                gathered_shape[axis] = len(axis_indices)
        if [size for size in gathered_shape if size != 1] != [size for size in shape if size != 1]:
            raise _create_unsupported_error("gather")
        return self._add_reshape(x, shape)

    def _add_dot_general(
        self, inputs: list[Value], input_shapes: list[Shape], dimension_numbers: Any, shape: Shape
    ) -> str:
        """Translates any `dot_general` as [batch, rows, contracted] @ [batch, contracted, columns]."""
        contracted_axes, batch_axes = dimension_numbers
        operands: list[Value] = []
        for index, (x, input_shape) in enumerate(zip(inputs, input_shapes, strict=True)):
            contracted = contracted_axes[index]
            batch = batch_axes[index]
            free = [axis for axis in range(len(input_shape)) if axis not in (*contracted, *batch)]
            axis_groups = [free, contracted] if index == 0 else [contracted, free]
            if batch:
                axis_groups.insert(0, batch)
            matrix_shape = [math.prod(input_shape[axis] for axis in group) for group in axis_groups]
            x = self._add_transpose(x, [axis for group in axis_groups for axis in group])
            operands.append(self._add_reshape(x, matrix_shape) if isinstance(x, str) else x.reshape(matrix_shape))
        return self._add_reshape(self._graph.add("MatMul", *operands), shape)


def _create_unsupported_error(primitive_name: str) -> UserError:
    return UserError(
        f"The network uses JAX's {primitive_name} in a form that has no ONNX translation. Export a .jax file instead."
    )


def _is_tensor(value: Value) -> bool:
    return isinstance(value, str)


def _is_symbolic(shape: Shape) -> bool:
    return any(map(jax.export.is_symbolic_dim, shape))


def _is_plain_convolution(params: dict[str, Any]) -> bool:
    """Returns whether Conv can express a convolution: it is not transposed, and has no negative padding."""
    is_transposed = any(dilation != 1 for dilation in params["lhs_dilation"])
    return not is_transposed and params["batch_group_count"] == 1 and min(_convert_padding(params["padding"])) >= 0


def _is_spatial_pooling(params: dict[str, Any]) -> bool:
    """Returns whether a `reduce_window` is an undilated pooling over the height and width of an NHWC array."""
    if len(params["window_dimensions"]) != 4 or {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return False
    return all(
        params["window_dimensions"][axis] == params["window_strides"][axis] == 1 and not any(params["padding"][axis])
        for axis in (0, 3)
    )


def _convert_padding(padding: Sequence[tuple[int, int]]) -> list[int]:
    """Converts JAX's (before, after) pairs to ONNX's order: all the befores, then all the afters."""
    before, after = zip(*padding, strict=True)
    return [int(size) for size in (*before, *after)]


def _replace_symbolic_dims(sizes: Shape, replacement: int) -> list[int]:
    return [replacement if jax.export.is_symbolic_dim(size) else int(size) for size in sizes]


def _remove_broadcasting(value: Value) -> Value:
    """Returns a constant with length 1 on each axis along which it was broadcast. A tensor is returned unchanged."""
    if isinstance(value, str) or 0 not in value.strides:
        return value
    return value[tuple(slice(None) if stride else slice(1) for stride in value.strides)]
