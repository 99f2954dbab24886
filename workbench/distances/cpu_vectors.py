"""Explicit SIMD for Numba, in generic LLVM vectors that each CPU splits to fit its registers.

Vectors take + - * and abs, and a scalar after the first operand stands for every lane. Loads and stores
check no bounds, and need a unit stride along the array's last axis.
"""

import operator
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_INT = ir.IntType(32)
_SQUARE = 8  # the side of a block that is transposed in registers
_SOURCE_DIGEST = zlib.crc32(Path(__file__).read_bytes())

# For the functions that kernels call. Without reference counts, passing an array costs nothing.
helper = njit(_nrt=False, forceinline=True, error_model="numpy", no_cpython_wrapper=True)


def kernel(*arguments: types.Type, variant: str = "") -> Callable[[Callable], Callable]:
    """Compiles a function for these argument types alone, free of the GIL and cached on disk."""

    def build(function: Callable) -> Callable:
        # Numba's cache watches only the function's own file, but is also keyed on its name.
        function.__qualname__ = f"{function.__name__}_{variant}_{_SOURCE_DIGEST:x}"
        return njit([arguments], nogil=True, cache=True, error_model="numpy")(function)

    return build


def array(dtype: Any, dimensions: int, layout: str = "C", writable: bool = False) -> types.Array:
    return types.Array(from_dtype(np.dtype(dtype)), dimensions, layout, readonly=not writable)


class Vector(types.Type):
    def __init__(self, dtype: types.Float, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _shuffle(builder: Any, a: Any, b: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT, len(order)), order))


def _as_vector(context: Any, builder: Any, value: Any, given: types.Type, vector: Vector) -> Any:
    if given == vector:
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    one = builder.insert_element(empty, context.cast(builder, value, given, vector.dtype), _INT(0))
    return _shuffle(builder, one, empty, [0] * vector.lanes)


def _address(context: Any, builder: Any, signature: Any, values: Any, vector: Vector) -> Any:
    """Of the vector at array[i, j], these being the call's first three arguments."""
    matrix = context.make_array(signature.args[0])(context, builder, values[0])
    offset = builder.mul(values[1], builder.extract_value(matrix.strides, 0))
    row = builder.gep(builder.bitcast(matrix.data, cgutils.voidptr_t), [offset])
    start = builder.gep(builder.bitcast(row, matrix.data.type), [values[2]])
    return builder.bitcast(start, context.get_value_type(vector).as_pointer())


@intrinsic(prefer_literal=True)
def full(_: Any, value: Any, lanes: Any) -> Any:
    vector = Vector(value, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _as_vector(context, builder, values[0], value, vector)

    return vector(value, lanes), emit


@intrinsic(prefer_literal=True)
def load(_: Any, matrix: Any, i: Any, j: Any, lanes: Any) -> Any:
    vector = Vector(matrix.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, vector), align=1)

    return vector(matrix, types.intp, types.intp, lanes), emit


@intrinsic
def store(_: Any, matrix: Any, i: Any, j: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[3], _address(context, builder, signature, values, vector), align=1)

    return types.void(matrix, types.intp, types.intp, vector), emit


def _lanewise(function: Any, operation: Callable, result: types.Type | None = None) -> Any:
    """Gives a function a meaning for vectors: an operation on an LLVM builder and its operands."""

    def first_vector(operands: Any) -> Any:
        return next((given for given in operands if isinstance(given, Vector)), None)

    def infer(a: Any, b: Any = None, c: Any = None) -> Any:
        vector = first_vector((a, b, c))
        return vector and (result or vector)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, pairs = first_vector(signature.args), zip(values, signature.args, strict=True)
        return operation(builder, *(_as_vector(context, builder, *pair, vector) for pair in pairs))

    type_callable(function)(lambda _: infer)
    lower_builtin(function, Vector, types.VarArg(types.Any))(emit)
    return function


def _define(operation: Callable, result: types.Type | None = None) -> Any:
    return _lanewise(lambda: None, operation, result)


def _llvm(name: str) -> Callable:
    def call(builder: Any, *operands: Any) -> Any:
        vector = operands[0].type
        signature = ir.FunctionType(vector, [vector] * len(operands))
        full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
        function = cgutils.get_or_insert_function(builder.module, signature, full_name)
        return builder.call(function, operands)

    return call


def _larger_magnitude(builder: Any, a: Any, b: Any) -> Any:
    """Compares the bits of values with no sign: as integers, NaN exceeds infinity and is kept."""
    bits = ir.VectorType(ir.IntType(32 if a.type.element == ir.FloatType() else 64), a.type.count)
    return builder.select(
        builder.icmp_signed(">", *(builder.bitcast(v, bits) for v in (a, b))), a, b
    )


def _any_outside(builder: Any, a: Any, low: Any, high: Any) -> Any:
    outside = builder.or_(builder.fcmp_ordered("<", a, low), builder.fcmp_ordered(">", a, high))
    return cgutils.is_true(builder, builder.bitcast(outside, ir.IntType(a.type.count)))


_lanewise(operator.add, ir.IRBuilder.fadd)
_lanewise(operator.sub, ir.IRBuilder.fsub)
_lanewise(operator.mul, ir.IRBuilder.fmul)
_lanewise(abs, _llvm("fabs"))
sqrt = _define(_llvm("sqrt"))
power = _define(_llvm("pow"))
multiply_add = _define(_llvm("fmuladd"))
minimum = _define(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
larger_magnitude = _define(_larger_magnitude)
any_outside = _define(_any_outside, types.boolean)


@intrinsic
def _transpose_square(_: Any, source: Any, i: Any, j: Any, target: Any) -> Any:
    vector, half = Vector(source.dtype, _SQUARE), _SQUARE // 2

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def address(matrix: int, row: Any, step: int, column: Any) -> Any:
            place = values[matrix], builder.add(row, row.type(step)), column
            return _address(context, builder, types.void(signature.args[matrix]), place, vector)

        _, i, j, _ = values
        rows = [builder.load(address(0, i, step, j), align=1) for step in range(_SQUARE)]
        # Swap the off-diagonal quarters of ever smaller squares.
        for size in (half, half // 2, half // 4):
            low = [lane - size + _SQUARE if lane & size else lane for lane in range(_SQUARE)]
            for a in (row for row in range(_SQUARE) if not row & size):
                pair = rows[a], rows[a + size]
                rows[a] = _shuffle(builder, *pair, low)
                rows[a + size] = _shuffle(builder, *pair, [lane + size for lane in low])
        for step, row in enumerate(rows):
            builder.store(row, address(3, j, step, i), align=1)

    return types.void(source, types.intp, types.intp, target), emit


@njit(_nrt=False, no_cpython_wrapper=True)
def transpose(source: np.ndarray, target: np.ndarray) -> None:
    """Writes source's transpose into the top left of target."""
    n, m = source.shape
    whole_n, whole_m = n - n % _SQUARE, m - m % _SQUARE
    for i in range(0, whole_n, _SQUARE):
        for j in range(0, whole_m, _SQUARE):
            _transpose_square(source, i, j, target)
    for i in range(n):
        for j in range(whole_m if i < whole_n else 0, m):
            target[j, i] = source[i, j]


@cache
def transposer(dtype: np.dtype) -> Callable:
    @kernel(array(dtype, 2, "A"), array(dtype, 2, "A", writable=True), variant=dtype.name)
    def copy_transposed(source: np.ndarray, target: np.ndarray) -> None:
        transpose(source, target)

    return copy_transposed
