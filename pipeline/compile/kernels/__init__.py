"""The kernels, one family a file. Each writes the loops around its own operation."""

from collections.abc import Callable
from dataclasses import dataclass

from . import (
    attention,
    conv,
    depthwise,
    gpu_attention,
    gpu_product,
    matmul,
    peak,
    pointwise,
    reduce,
    rows,
    sequential,
    winograd,
)
from .group import Kernel


@dataclass(frozen=True)
class Family:
    write: Callable[[Kernel], None]
    takes_epilogue: bool  # it hands each result to `Kernel.write` and never reads one back
    reads_memory: bool  # it reads its inputs many times, or by address


# An operation that is not here is computed element by element, inside whichever kernel needs it.
FAMILIES = {
    "packed_matmul": Family(matmul.packed_matmul, takes_epilogue=True, reads_memory=True),
    "packed_conv": Family(conv.packed_conv, takes_epilogue=True, reads_memory=True),
    "depthwise_conv": Family(depthwise.depthwise_conv, takes_epilogue=True, reads_memory=True),
    "winograd_input": Family(winograd.winograd_input, takes_epilogue=False, reads_memory=True),
    "winograd_output": Family(winograd.winograd_output, takes_epilogue=True, reads_memory=True),
    "packed_attention": Family(attention.packed_attention, takes_epilogue=True, reads_memory=True),
    "gpu_matmul": Family(gpu_product.gpu_matmul, takes_epilogue=True, reads_memory=True),
    "gpu_conv": Family(gpu_product.gpu_conv, takes_epilogue=True, reads_memory=True),
    "gpu_attention": Family(gpu_attention.gpu_attention, takes_epilogue=True, reads_memory=True),
    "reduce": Family(reduce.reduce, takes_epilogue=True, reads_memory=False),
    "normalize": Family(rows.normalize, takes_epilogue=True, reads_memory=True),
    "softmax": Family(rows.softmax, takes_epilogue=False, reads_memory=False),
    "concat": Family(pointwise.concat, takes_epilogue=False, reads_memory=False),
    "dilate": Family(pointwise.dilate, takes_epilogue=True, reads_memory=True),
    "peak": Family(peak.peak, takes_epilogue=False, reads_memory=False),
    "arg_reduce": Family(sequential.arg_reduce, takes_epilogue=True, reads_memory=False),
    "scan": Family(sequential.scan, takes_epilogue=True, reads_memory=False),
    "argsort": Family(sequential.argsort, takes_epilogue=False, reads_memory=True),
    "scatter": Family(sequential.scatter, takes_epilogue=False, reads_memory=False),
}


def write_kernel(kernel: Kernel) -> None:
    anchor = kernel.group.anchor
    if 0 not in kernel.group.root.shape:
        (FAMILIES[anchor.op].write if anchor else pointwise.pointwise)(kernel)
