"""Explicit SIMD for Numba, in generic LLVM vectors that each CPU splits to fit its registers.

Vectors take + - * and abs; after the first operand, a scalar stands for every lane. Loads and
stores check no bounds, and need a unit stride along the matrix's rows.
"""

import operator
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from llvmlite import ir
from numba import extending, from_dtype, njit, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from workbench.jit import cached_njit

_INT = ir.IntType(32)
_SQUARE = 8  # the side of a block that is transposed in registers
_SOURCE_DIGEST = zlib.crc32(Path(__file__).read_bytes())

# For the functions that only kernels may call. They count no references, so must never make or
# return an array, and have no entry from Python, which saves a fifth of the time to compile.
INNER: dict[str, Any] = {"_nrt": False, "forceinline": True, "error_model": "numpy"}
INNER |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
helper = njit(**INNER)
intrinsic: Any = extending.intrinsic  # its stubs take the typing context for an argument


def kernel(*arguments: types.Type, variant: str) -> Callable[[Callable], Callable]:
    """Compiles a function for these argument types alone, free of the GIL and cached on disk."""

    def build(function: Callable) -> Callable:
        # Numba's cache watches only the function's own file, but is also keyed on its name.
        function.__qualname__ = f"{function.__name__}_{variant}_{_SOURCE_DIGEST:x}"
        return cached_njit([arguments], nogil=True, error_model="numpy")(function)

    return build


def array(
    dtype: Any, dimensions: int, layout: Literal["C", "A"] = "C", writable: bool = False
) -> types.Array:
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


def _repeat(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    return _shuffle(builder, builder.insert_element(empty, scalar, _INT(0)), empty, [0] * lanes)


def _pointer(context: Any, builder: Any, kind: Any, place: Any, lanes: int) -> Any:
    matrix, i, j = place
    fields = context.make_array(kind)(context, builder, matrix)
    offset = builder.mul(i, builder.extract_value(fields.strides, 0))
    row = builder.gep(builder.bitcast(fields.data, cgutils.voidptr_t), [offset])
    start = builder.gep(builder.bitcast(row, fields.data.type), [j])
    return builder.bitcast(start, context.get_value_type(Vector(kind.dtype, lanes)).as_pointer())


@intrinsic(prefer_literal=True)
def full(_: Any, value: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _repeat(builder, values[0], lanes.literal_value)

    return Vector(value, lanes.literal_value)(value, lanes), emit


@intrinsic
def load(_: Any, matrix: Any, i: Any, j: Any, like: Any) -> Any:
    """The vector from matrix[i, j] on, with as many lanes as `like`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_pointer(context, builder, matrix, values[:3], like.lanes), align=1)

    return Vector(matrix.dtype, like.lanes)(matrix, types.intp, types.intp, like), emit


@intrinsic(prefer_literal=True)
def store(_: Any, matrix: Any, i: Any, j: Any, vector: Any, rows: Any) -> Any:
    """Stores a vector from matrix[i, j] on, cut into so many rows."""
    width = vector.lanes // rows.literal_value

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, i, j, whole, _ = values
        for row, lanes in enumerate(np.arange(vector.lanes).reshape(-1, width).tolist()):
            place = target, builder.add(i, i.type(row)), j
            pointer = _pointer(context, builder, matrix, place, width)
            builder.store(_shuffle(builder, whole, whole, lanes), pointer, align=1)

    return types.void(matrix, types.intp, types.intp, vector, rows), emit


@intrinsic
def concatenate(_: Any, a: Any, b: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _shuffle(builder, values[0], values[1], list(range(2 * a.lanes)))

    return Vector(a.dtype, 2 * a.lanes)(a, a), emit


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    result = Vector(dtype.instance_type, vector.lanes)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cast = builder.fpext if result.dtype == types.float64 else builder.fptrunc
        return cast(values[0], context.get_value_type(result))

    return result(vector, dtype), emit


def _lanewise(operation: Callable, function: Any = None, result: types.Type | None = None) -> Any:
    """Makes a function of vectors, or extends one, from an operation on an LLVM builder."""
    kinds = (Vector,) if function else (Vector, types.Float)  # new functions take scalars too
    function = function or (lambda: None)

    def infer(vector: Any, second: Any = None, third: Any = None) -> Any:
        return (result or vector) if isinstance(vector, kinds) else None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, operands = signature.args[0], []
        for value, given in zip(values, signature.args):
            if given != vector:
                scalar = context.cast(builder, value, given, vector.dtype)
                value = _repeat(builder, scalar, vector.lanes)
            operands.append(value)
        return operation(builder, *operands)

    type_callable(function)(lambda _: infer)
    for kind in kinds:
        lower_builtin(function, kind, types.VarArg(types.Any))(emit)
    return function


def _llvm(name: str) -> Callable:
    def call(builder: Any, *operands: Any) -> Any:
        kind = operands[0].type
        signature = ir.FunctionType(kind, [kind] * len(operands))
        lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
        full_name = f"llvm.{name}.{lanes}{getattr(kind, 'element', kind).intrinsic_name}"
        function = cgutils.get_or_insert_function(builder.module, signature, full_name)
        return builder.call(function, operands)

    return call


def _larger_magnitude(builder: Any, a: Any, b: Any) -> Any:
    """Compares the bits of values with no sign: as integers, NaN exceeds infinity and is kept."""
    bits = ir.VectorType(ir.IntType(32 if a.type.element == ir.FloatType() else 64), a.type.count)
    larger = _llvm("smax")(builder, builder.bitcast(a, bits), builder.bitcast(b, bits))
    return builder.bitcast(larger, a.type)


def _any_outside(builder: Any, a: Any, low: Any, high: Any) -> Any:
    outside = builder.or_(builder.fcmp_ordered("<", a, low), builder.fcmp_ordered(">", a, high))
    return cgutils.is_true(builder, builder.bitcast(outside, ir.IntType(a.type.count)))


_lanewise(ir.IRBuilder.fadd, operator.add)
_lanewise(ir.IRBuilder.fsub, operator.sub)
_lanewise(ir.IRBuilder.fmul, operator.mul)
_lanewise(_llvm("fabs"), abs)
sqrt = _lanewise(_llvm("sqrt"))
power = _lanewise(_llvm("pow"))
multiply_add = _lanewise(_llvm("fmuladd"))
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
larger_magnitude = _lanewise(_larger_magnitude)
any_outside = _lanewise(_any_outside, result=types.boolean)


@intrinsic
def prefetch(_: Any, matrix: Any, i: Any, j: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        place = builder.bitcast(_pointer(context, builder, matrix, values, 1), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [place.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [place, _INT(0), _INT(3), _INT(1)])  # to read, into level 2, data

    return types.void(matrix, types.intp, types.intp), emit


@intrinsic
def _transpose_square(_: Any, source: Any, i: Any, j: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def pointers(kind: Any, matrix: Any, top: Any, left: Any) -> list:
            rows = [builder.add(top, top.type(row)) for row in range(_SQUARE)]
            return [_pointer(context, builder, kind, (matrix, row, left), _SQUARE) for row in rows]

        rows = [builder.load(pointer, align=1) for pointer in pointers(source, *values[:3])]
        for size in (4, 2, 1):  # swap the off-diagonal quarters of ever smaller squares
            low = [lane - size + _SQUARE if lane & size else lane for lane in range(_SQUARE)]
            for a in (row for row in range(_SQUARE) if not row & size):
                pair = rows[a], rows[a + size]
                rows[a] = _shuffle(builder, *pair, low)
                rows[a + size] = _shuffle(builder, *pair, [lane + size for lane in low])
        for row, pointer in zip(rows, pointers(target, values[3], values[2], values[1])):
            builder.store(row, pointer, align=1)

    return types.void(source, types.intp, types.intp, target), emit


@helper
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
