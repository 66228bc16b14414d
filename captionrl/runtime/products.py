"""Matrix products in the form that runs fastest for a decoder's shapes.

A decoding step has few input rows and large weights, so in fp32 on a CPU most of its time goes into reading the
weights. With MKL's AVX2 kernels, we cut the weights into blocks of consecutive rows. One thread reads each block, once
and in order, and the block stays in that core's cache. Its AVX-512 kernels are slower that way, and faster with the
weights as the left factor.

In bf16 on a CPU, oneDNN compiles a kernel for each new shape, which takes longer than a small product and keeps a
megabyte. Captions end at different steps, so rows are padded to one of a few counts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEW_ROWS, MANY_WEIGHTS = 256, 750_000
OUTPUT_BLOCK, SUMMED_BLOCK = 128, 256  # rows of the weights
TRANSPOSED_ROWS = range(8, 65)
# MKL uses AVX-512 only on Intel's processors.
MKL_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and "Intel" in str(
    torch.cpu.get_capabilities().get("cpu_name")
)


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The type that autocast would give a matrix product with `weight`."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    """`F.linear` for (N, D) inputs, without a gradient."""
    if bias is None or not inputs.is_cpu or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        result = padded_linear(inputs, weight, bias)
        return result if out is None else out.copy_(result)
    out = inputs.new_empty(len(inputs), len(weight)) if out is None else out
    if MKL_HAS_AVX512 and len(inputs) in TRANSPOSED_ROWS and _is_memory_bound(inputs, weight):
        return torch.add((weight @ inputs.T).T, bias, out=out)
    blocked_rows = len(weight) // OUTPUT_BLOCK * OUTPUT_BLOCK if _gains_from_blocks(inputs, weight) else 0
    if blocked_rows:
        blocks = weight[:blocked_rows].unflatten(0, (-1, OUTPUT_BLOCK))
        parts = torch.bmm(inputs.expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1)
        torch.add(parts, bias[:blocked_rows].view(parts.shape[1:]), out=out[:, :blocked_rows].view(parts.shape))
    if blocked_rows < len(weight):
        torch.addmm(bias[blocked_rows:], inputs, weight[blocked_rows:].T, out=out[:, blocked_rows:])
    return out


class ColdLinear(nn.Linear):
    """A layer of a model that no cache holds, so that each decoding step reads even its small weights from memory."""

    def forward(self, inputs: Tensor) -> Tensor:
        is_fp32 = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if torch.is_grad_enabled() or not is_fp32:
            return super().forward(inputs)
        rows, weight, bias = inputs.flatten(0, -2), self.weight, self.bias
        if MKL_HAS_AVX512 and len(rows) in TRANSPOSED_ROWS:
            result = ((weight @ rows.T).T if bias is None else (weight @ rows.T).T + bias).contiguous()
        elif _gains_from_blocks(rows, weight):
            result = linear(rows, weight, rows.new_zeros(len(weight)) if bias is None else bias)
        else:
            return super().forward(inputs)
        return result if inputs.ndim == 2 else result.unflatten(0, inputs.shape[:-1])


def padded_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for (N, D) inputs."""
    if inputs.is_cpu and compute_dtype(weight) == torch.bfloat16:
        return F.linear(pad_rows(inputs.bfloat16()), weight, bias)[: len(inputs)]
    return F.linear(inputs, weight, bias)


def pad_rows(rows: Tensor) -> Tensor:
    """With rows of zeros added to (N, D), if its products are oneDNN's. From 128 rows on, it adds at most an eighth."""
    if not (rows.is_cpu and rows.dtype == torch.bfloat16):
        return rows
    missing = -len(rows) % max(16, 2 ** len(rows).bit_length() // 16)
    return torch.cat([rows, rows.new_zeros(missing, rows.shape[1])]) if missing else rows


def input_gradient(gradient: Tensor, weight: Tensor) -> Tensor:
    """`gradient @ weight`."""
    if not _gains_from_blocks(gradient, weight) or len(weight) % SUMMED_BLOCK:
        return (pad_rows(gradient) @ weight)[: len(gradient)]
    blocks = weight.unflatten(0, (-1, SUMMED_BLOCK))
    return torch.bmm(gradient.unflatten(1, blocks.shape[:2]).transpose(0, 1), blocks).sum(0)


def _gains_from_blocks(rows: Tensor, weight: Tensor) -> bool:
    return not MKL_HAS_AVX512 and _is_memory_bound(rows, weight)


def _is_memory_bound(rows: Tensor, weight: Tensor) -> bool:
    return rows.is_cpu and rows.dtype == torch.float32 and len(rows) <= FEW_ROWS and weight.numel() >= MANY_WEIGHTS
