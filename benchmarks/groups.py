"""The groups, by name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from . import (
    attention,
    backward,
    block_fp8,
    chosen,
    compile_time,
    decode,
    drop_ins,
    everyday,
    few_tiles,
    formulas,
    four_bit,
    fused,
    gemm,
    masked,
    memory,
    models,
    rows,
    scans,
    sparse,
    spellings,
    switches,
    takes,
    topk,
    varlen,
)
from .case import Case
from .formulas import library
from .formulas.attention import BACKWARD_CASES, CALL_CASES
from .formulas.compiling import CASES as PLANNING_CASES
from .formulas.memory import CASES as PEAK_CASES
from .formulas.plans import CASES as PLAN_CASES


@dataclass(frozen=True)
class Group:
    summary: str
    cases: Sequence[Case]
    needs_gpu: bool = True
    target: str | None = None  # for WAVEGEN_TARGET


GROUPS = {
    "gemm": Group("matmul against torch.matmul (cuBLAS)", gemm.CASES),
    "attention": Group("attention against SDPA on cuDNN", attention.CASES),
    "backward": Group("attention's gradients against SDPA on cuDNN", backward.CASES),
    "masked": Group("attention with a mask and a bias against the faster of FlexAttention and SDPA", masked.CASES),
    "varlen": Group("attention_varlen against our dense causal attention at length 4096, by rate", varlen.CASES),
    "decode": Group("attention_decode against a device copy, by bytes moved", decode.CASES),
    "fp8_cache": Group("attention_decode from an fp8 cache against a device copy of its bytes", drop_ins.FP8_CASES),
    "prefill": Group("chunked prefill beside decoding, on pages, against two flat calls", drop_ins.PREFILL_CASES),
    "drop_ins": Group("each drop-in function against our own", drop_ins.CASES),
    "training": Group("dropout and head dim 512 against SDPA's fastest back end", drop_ins.TRAINING_CASES),
    "topk": Group("topk_attention, selection included, against dense causal SDPA on cuDNN", topk.CASES),
    "memory": Group("attention's peak beyond inputs, outputs and gradients, with a per-key bias", memory.CASES),
    "sparse": Group("2:4 and 8-bit products against dense cuBLAS of the same dtype", sparse.CASES),
    "rows": Group("softmax and rms_norm against a device copy", rows.CASES),
    "examples": Group("fused GEMMs against torch.compile, sigmoid attention against our attention", fused.CASES),
    "four_bit": Group("GPTQ and MXFP4 weights as stored, against cuBLAS on bf16 weights", four_bit.CASES),
    "block_fp8": Group("block-scaled fp8 against torch._scaled_mm, and its quantiser against a copy", block_fp8.CASES),
    "scans": Group("a gated recurrence against a device copy, and a mixture-of-experts layer", scans.CASES),
    "takes": Group("RoPE by take, and dropout by random, against a device copy", takes.CASES),
    "spellings": Group("a user's attention, written in several ways, against SDPA on cuDNN", spellings.CASES),
    "everyday": Group("kernels as a newcomer writes them, each against the peer that it names", everyday.CASES),
    "chosen": Group("the compiler's tiles against the best hand-picked ones", chosen.HAND_CASES),
    "tuned": Group("the compiler's tiles against wg.autotune's winner, at seeded sizes", chosen.TUNED_CASES),
    "few_tiles": Group("split products, attention and long rows against the fastest peer", few_tiles.CASES),
    "formulas": Group("each formula's forward pass, against the peer that it names or torch.compile", formulas.CASES),
    "formula_training": Group("the same, forward and backward together", formulas.TRAINING_CASES),
    "formula_attention": Group("attention's formula, in four spellings, against ours", formulas.ATTENTION_CASES),
    "formula_backward": Group("the gradients of attention's formula against SDPA on cuDNN", BACKWARD_CASES),
    "formula_library": Group("softmax, rms_norm and matmul as formulas, against the library's", library.CASES),
    "formula_library_training": Group("the same, forward and backward together", library.TRAINING_CASES),
    "plans": Group("the same with five products, beside seven and beside the library's", PLAN_CASES),
    "formula_memory": Group("each attention formula's peak beyond inputs, outputs and gradients", PEAK_CASES),
    "formula_call": Group("host time of a warm call of attention's formula against our attention", CALL_CASES),
    "formula_compile": Group("attention's first call of both passes; planning", PLANNING_CASES, needs_gpu=False),
    "switches": Group("a transformation switched off, against the same kernel with it on", switches.CASES),
    "models": Group("a Llama-shaped model from Transformers, against the same on SDPA", models.CASES),
    "ampere": Group("attention for sm_80 against SDPA on FlashAttention-2", attention.AMPERE_CASES, target="sm_80"),
    "call": Group("host time of a warm matmul against torch.mm", gemm.CALL_CASES),
    "compile": Group("the first call of causal attention, dim 128", [compile_time.FirstCall()], needs_gpu=False),
    "cpu": Group("f32 against torch on the same cores", [gemm.CPU_CASE, attention.CPU_CASE], needs_gpu=False),
}
