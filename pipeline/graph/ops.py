"""The graph's operations. Each function checks its operands and gives the result's shape and dtype.

Nothing is implicit but broadcasting: operands have one dtype, and axes count from 0. float16 and bfloat16
are for storage alone, so arithmetic on them is a cast to float32 and back, as it is in PyTorch.
No operation traps or reads outside a tensor; a `Guard` reports the inputs that would have made it.
"""

from collections.abc import Sequence

import sympy

from .ir import Node
from .sizes import Shape, Size, floor_div, is_static, normal, product

FLOATS = frozenset({"float32", "float64"})
HALVES = frozenset({"float16", "bfloat16"})
INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {"bool"}
ORDERED = NUMBERS | {"bool"}

# These have the meaning that C gives them; `round` takes halves to even.
FLOAT_FUNCTIONS = (
    "exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "erf", "erfc",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
    "floor", "ceil", "trunc", "round",
)  # fmt: skip
COMPARISONS = ("eq", "ne", "lt", "le")

# Operation -> (number of operands, their dtypes). Integers wrap around.
ARITHMETIC = {
    **dict.fromkeys(FLOAT_FUNCTIONS, (1, FLOATS)),
    **dict.fromkeys(("neg", "abs"), (1, NUMBERS)),
    **dict.fromkeys(("add", "sub", "mul"), (2, NUMBERS)),
    **dict.fromkeys(("div", "rem"), (2, NUMBERS)),  # as C's / and fmod or %; an integer over 0 gives 0
    **dict.fromkeys(("pow", "atan2"), (2, FLOATS)),
    **dict.fromkeys(("max", "min"), (2, ORDERED)),  # NaN if either is
    **dict.fromkeys(COMPARISONS, (2, ORDERED)),
    "not": (1, BITS),
    **dict.fromkeys(("and", "or", "xor"), (2, BITS)),
    **dict.fromkeys(("shl", "shr"), (2, INTEGERS)),  # a count outside the width shifts every bit out
}
ELEMENTWISE = frozenset({*ARITHMETIC, "where", "cast", "bitcast"})

Scalar = bool | int | float
Padding = Sequence[tuple[Size, Size]]


class MalformedNodeError(ValueError):
    """The operands do not fit the operation."""


def _require(condition: bool, op: str, *operands: object) -> None:
    if not condition:
        raise MalformedNodeError(f"`{op}` cannot take {', '.join(map(repr, operands))}")


def _node(op: str, inputs: Sequence[Node], shape: Sequence[Size], dtype: str, **attrs: object) -> Node:
    return Node(op, tuple(inputs), tuple(normal(size) for size in shape), dtype, attrs)


def _may_equal(first: Sequence[Size], second: Sequence[Size]) -> bool:
    """Two spellings of a dynamic size can be equal for reasons that only the exporter knows."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or not is_static((a, b)) for a, b in pairs)


def _resized(x: Node, axis: int, size: Size) -> Shape:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule, where only a static 1 stretches."""
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        stretched = [size for size in sizes if size != 1] or [1]
        _require(all(_may_equal([size], stretched[:1]) for size in stretched), "broadcast", *shapes)
        result.append(stretched[0])
    return tuple(result)


# Sources


def input(name: str, shape: Sequence[Size], dtype: str) -> Node:
    return _node("input", (), shape, dtype, name=name)


def weight(name: str, shape: Sequence[int], dtype: str) -> Node:
    """A tensor of the weights file: a parameter, a buffer or any other tensor constant."""
    return _node("weight", (), shape, dtype, name=name)


def constant(value: Scalar, dtype: str) -> Node:
    """A 0-d number in the code. The dtype must hold it; a float is rounded to the dtype."""
    kind = bool if dtype == "bool" else int if dtype in INTEGERS else float
    return _node("constant", (), (), dtype, value=kind(value))


def size(value: Size) -> Node:
    """A size, as a 0-d int64."""
    value = normal(value)
    return constant(value, "int64") if isinstance(value, int) else _node("size", (), (), "int64", value=value)


def iota(length: Size) -> Node:
    """0, 1, … length - 1, as int64."""
    return _node("iota", (), (length,), "int64")


# Element by element


def apply(op: str, *operands: Node) -> Node:
    """One of `ARITHMETIC`."""
    count, dtypes = ARITHMETIC[op]
    dtype = operands[0].dtype
    _require(len(operands) == count and {x.dtype for x in operands} <= dtypes & {dtype}, op, *operands)
    shape = broadcast_shapes(*(x.shape for x in operands))
    return _node(op, operands, shape, "bool" if op in COMPARISONS else dtype)


def where(condition: Node, if_true: Node, if_false: Node) -> Node:
    operands = (condition, if_true, if_false)
    _require(condition.dtype == "bool" and if_true.dtype == if_false.dtype, "where", *operands)
    return _node("where", operands, broadcast_shapes(*(x.shape for x in operands)), if_true.dtype)


def cast(x: Node, dtype: str) -> Node:
    """To bool is `x != 0`. A float is truncated to int64 and then wraps; past int64 it is unspecified."""
    return x if x.dtype == dtype else _node("cast", (x,), x.shape, dtype)


def bitcast(x: Node, dtype: str) -> Node:
    """The same bits as another dtype of the same width."""
    widths = {name.lstrip("abcdefghijklmnopqrstuvwxyz") for name in (x.dtype, dtype)}
    _require(len(widths) == 1, "bitcast", x, dtype)
    return x if x.dtype == dtype else _node("bitcast", (x,), x.shape, dtype)


# Moving elements


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    _require(_may_equal([product(shape)], [product(x.shape)]), "reshape", x, shape)
    return x if tuple(shape) == x.shape else _node("reshape", (x,), shape, x.dtype)


def permute(x: Node, axes: Sequence[int]) -> Node:
    _require(sorted(axes) == list(range(x.rank)), "permute", x, axes)
    if list(axes) == sorted(axes):
        return x
    return _node("permute", (x,), [x.shape[axis] for axis in axes], x.dtype, axes=tuple(axes))


def expand(x: Node, shape: Sequence[Size]) -> Node:
    _require(_may_equal(broadcast_shapes(x.shape, tuple(shape)), shape), "expand", x, shape)
    return x if tuple(shape) == x.shape else _node("expand", (x,), shape, x.dtype)


def slice(x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
    """Elements start, start + step, …, which must all exist. The step may be negative."""
    start, length = normal(start), normal(length)
    _require(0 <= axis < x.rank, "slice", x, axis)
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    if is_static((start, length, x.shape[axis])) and length:
        ends = (start, start + (length - 1) * step)
        _require(all(0 <= end < x.shape[axis] for end in ends), "slice", x, axis, start, length, step)
    return _node("slice", (x,), _resized(x, axis, length), x.dtype, axis=axis, start=start, step=step)


def window(x: Node, axis: int, length: Size, step: int = 1, dilation: int = 1) -> Node:
    """Every whole window along an axis: result[…, i, …, k] = x[…, i * step + k * dilation, …]."""
    _require(0 <= axis < x.rank, "window", x, axis)
    count = floor_div(x.shape[axis] - dilation * (length - 1) - 1, step) + 1
    shape = (*_resized(x, axis, count), length)
    return _node("window", (x,), shape, x.dtype, axis=axis, step=step, dilation=dilation)


def concat(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    same = (
        x.dtype == first.dtype and _may_equal(_resized(x, axis, 0), _resized(first, axis, 0)) for x in parts
    )
    _require(0 <= axis < first.rank and all(same), "concat", *parts)
    parts = [x for x in parts if x.shape[axis] != 0] or [first]
    if len(parts) == 1:
        return parts[0]
    shape = _resized(first, axis, sum(x.shape[axis] for x in parts))
    return _node("concat", parts, shape, first.dtype, axis=axis)


def pad(x: Node, padding: Padding, value: Scalar = 0) -> Node:
    """Put (before, after) copies of the value around each axis. Neither may be negative."""
    padding = tuple((normal(before), normal(after)) for before, after in padding)
    amounts = [amount for pair in padding for amount in pair]
    _require(len(padding) == x.rank and not any(sympy.S(n).is_negative for n in amounts), "pad", x, padding)
    if all(amount == 0 for amount in amounts):
        return x
    shape = [size + before + after for size, (before, after) in zip(x.shape, padding, strict=True)]
    return _node("pad", (x, constant(value, x.dtype)), shape, x.dtype, padding=padding)


def dilate(x: Node, strides: Sequence[int], value: Scalar = 0) -> Node:
    """Put stride - 1 copies of the value between neighbours, on each axis."""
    _require(len(strides) == x.rank and all(stride >= 1 for stride in strides), "dilate", x, strides)
    if all(stride == 1 for stride in strides):
        return x
    shape = [
        0 if size == 0 else (size - 1) * stride + 1 for size, stride in zip(x.shape, strides, strict=True)
    ]
    value = constant(value, x.dtype).attrs["value"]  # an attribute, since it becomes part of the kernel
    return _node("dilate", (x,), shape, x.dtype, strides=tuple(strides), value=value)


def _indexed_shape(op: str, x: Node, indices: Sequence[Node]) -> Shape:
    _require(0 < len(indices) <= x.rank and all(i.dtype == "int64" for i in indices), op, x, *indices)
    return broadcast_shapes(*(index.shape for index in indices)) + x.shape[len(indices) :]


def gather(x: Node, indices: Sequence[Node]) -> Node:
    """NumPy's x[i, j, …] on the leading axes, except that each index is clamped into its axis."""
    return _node("gather", (x, *indices), _indexed_shape("gather", x, indices), x.dtype)


def scatter(x: Node, indices: Sequence[Node], updates: Node, combine: str = "set") -> Node:
    """A copy of x with x[i, j, …] set to, or combined with, the updates, one by one in row-major order.

    `combine` is set, add, mul, max or min. Indices are as in `gather`.
    """
    allowed = combine == "set" or x.dtype in ARITHMETIC[combine][1]
    _require(allowed and updates.dtype == x.dtype, "scatter", x, updates, combine)
    updates = expand(updates, _indexed_shape("scatter", x, indices))
    return _node("scatter", (x, updates, *indices), x.shape, x.dtype, combine=combine)


# Along axes


def reduce(x: Node, combine: str, axes: Sequence[int]) -> Node:
    """Combine by add, mul, max or min, leaving the axes at size 1. An empty axis gives the identity."""
    _require(
        x.dtype in ARITHMETIC[combine][1] and set(axes) <= set(range(x.rank)), "reduce", x, combine, axes
    )
    axes = tuple(sorted({axis for axis in axes if x.shape[axis] != 1}))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return _node("reduce", (x,), shape, x.dtype, combine=combine, axes=axes) if axes else x


def arg_reduce(x: Node, combine: str, axis: int) -> Node:
    """The index of the first NaN or, without one, of the first max or min. The axis stays, at size 1."""
    _require(x.dtype in ORDERED and 0 <= axis < x.rank, "arg_reduce", x, axis)
    return _node("arg_reduce", (x,), _resized(x, axis, 1), "int64", combine=combine, axis=axis)


def scan(x: Node, combine: str, axis: int) -> Node:
    """The running add, mul, max or min, each element's own included."""
    _require(x.dtype in ARITHMETIC[combine][1] and 0 <= axis < x.rank, "scan", x, combine, axis)
    return _node("scan", (x,), x.shape, x.dtype, combine=combine, axis=axis)


def argsort(x: Node, axis: int, descending: bool = False) -> Node:
    """Stable, with NaN as the greatest value."""
    _require(x.dtype in ORDERED and 0 <= axis < x.rank, "argsort", x, axis)
    return _node("argsort", (x,), x.shape, "int64", axis=axis, descending=descending)


def softmax(x: Node, axis: int) -> Node:
    _require(x.dtype in FLOATS and 0 <= axis < x.rank, "softmax", x, axis)
    return _node("softmax", (x,), x.shape, x.dtype, axis=axis)


def normalize(x: Node, axes: Sequence[int], epsilon: float) -> Node:
    """(x - mean) / sqrt(variance + epsilon) over the axes, with the biased variance."""
    _require(x.dtype in FLOATS and set(axes) <= set(range(x.rank)), "normalize", x, axes)
    return _node("normalize", (x,), x.shape, x.dtype, axes=tuple(sorted(axes)), epsilon=epsilon)


# Sums of products


def matmul(a: Node, b: Node) -> Node:
    """[…, M, K] times […, K, N]. The leading axes broadcast."""
    fits = a.rank >= 2 and b.rank >= 2 and _may_equal(a.shape[-1:], b.shape[-2:-1])
    _require(fits and a.dtype == b.dtype and a.dtype in NUMBERS, "matmul", a, b)
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return _node("matmul", (a, b), shape, a.dtype)


def attention(query: Node, key: Node, value: Node, bias: Node | None, scale: float) -> Node:
    """softmax(query · keyᵀ * scale + bias) · value, where a row of nothing but -inf gives zeros.

    The operands are […, L, E], […, S, E] and […, S, V] with the same leading axes. The bias broadcasts
    to […, L, S].
    """
    operands = (query, key, value) if bias is None else (query, key, value, bias)
    fits = all(x.rank >= 2 and _may_equal(x.shape[:-2], query.shape[:-2]) for x in (query, key, value))
    _require(fits and {x.dtype for x in operands} <= FLOATS & {query.dtype}, "attention", *operands)
    return _node("attention", operands, (*query.shape[:-1], value.shape[-1]), query.dtype, scale=scale)


def conv(
    x: Node, kernel: Node, strides: Sequence[int], padding: Padding, dilations: Sequence[int], groups: int = 1
) -> Node:
    """[N, C, *space] with [O, C / groups, *taps], padded with zeros by (before, after) on each axis."""
    _require_convolvable("conv", x, kernel, strides, padding, dilations)
    _require(
        x.shape[1] == kernel.shape[1] * groups and kernel.shape[0] % groups == 0, "conv", x, kernel, groups
    )
    axes = zip(x.shape[2:], kernel.shape[2:], strides, padding, dilations, strict=True)
    space = [floor_div(n + sum(ends) - gap * (taps - 1) - 1, step) + 1 for n, taps, step, ends, gap in axes]
    return _convolution("conv", x, kernel, (kernel.shape[0], *space), strides, padding, dilations, groups)


def conv_transpose(
    x: Node, kernel: Node, strides: Sequence[int], padding: Padding, dilations: Sequence[int], groups: int = 1
) -> Node:
    """[N, C, *space] with [C, O / groups, *taps].

    The padding is cut off the full result. A negative `after`, as from PyTorch's `padding - output_padding`,
    adds zeros to it.
    """
    _require_convolvable("conv_transpose", x, kernel, strides, padding, dilations)
    _require(x.shape[1] == kernel.shape[0] and kernel.shape[0] % groups == 0, "conv_transpose", x, kernel)
    axes = zip(x.shape[2:], kernel.shape[2:], strides, padding, dilations, strict=True)
    space = [(n - 1) * step + gap * (taps - 1) + 1 - sum(ends) for n, taps, step, ends, gap in axes]
    shape = (kernel.shape[1] * groups, *space)
    return _convolution("conv_transpose", x, kernel, shape, strides, padding, dilations, groups)


def _require_convolvable(op: str, x: Node, kernel: Node, *per_axis: Sequence[object]) -> None:
    fits = x.rank == kernel.rank >= 3 and all(len(values) == x.rank - 2 for values in per_axis)
    fits = fits and is_static(kernel.shape) and x.dtype == kernel.dtype and x.dtype in NUMBERS
    _require(fits, op, x, kernel, *per_axis)


def _convolution(
    op: str, x: Node, kernel: Node, shape: Shape,
    strides: Sequence[int], padding: Padding, dilations: Sequence[int], groups: int,
) -> Node:  # fmt: skip
    return _node(
        op, (x, kernel), (x.shape[0], *shape), x.dtype,
        strides=tuple(strides), dilations=tuple(dilations), groups=groups,
        padding=tuple((normal(before), normal(after)) for before, after in padding),
    )  # fmt: skip
