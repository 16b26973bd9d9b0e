"""Importing this registers `attn_implementation="wavegen"` with Hugging Face Transformers.

A model asks once a forward pass for a mask, and hands it to each layer's attention. The reference for both is the
model's eager attention.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from wavegen import Error
from wavegen.functional import BlockMask, attention
from wavegen.runtime.torch_link.eager import has_elements
from wavegen.runtime.torch_link.internals import tree_map_only, without_subclass_overrides

try:
    from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
except ImportError as error:
    raise ImportError("wavegen.transformers needs Transformers: pip install 'wavegen[transformers]'") from error

from ._models import NAME, install_checks, refuse_model

__all__: list[str] = []

_Window = tuple[int | None, int | None]

# Models pass their own arguments on to every layer. These have no bearing on attention, or are in the mask already.
_HARMLESS = frozenset(
    """
    block_sequence_ids cache_position cu_seq_lens_k cu_seqlens decoder_attention_mask decoder_input_ids deterministic
    grid_thw image_grid_thw indices input_ids interpolate_pos_encoding labels logits_to_keep max_length_k max_length_q
    max_seqlen mm_token_type_ids num_items_in_batch position_embeddings position_ids return_dict seq_idx shift_labels
    token_type_ids use_cache
""".split()
)
# What models and torch.compile ask of a tensor without reading it. A property arrives as its getter.
_METADATA = tuple(
    getattr(Tensor, name)
    for name in """
    _is_view dim get_device is_conj is_floating_point is_neg numel size storage_offset stride untyped_storage
""".split()
) + tuple(
    getattr(Tensor, name).__get__
    for name in """
    _base device dtype grad is_cpu is_cuda is_leaf is_meta is_mkldnn is_nested is_quantized is_sparse layout ndim
    requires_grad shape
""".split()
)
_MOVES = Tensor.contiguous, Tensor.cpu, Tensor.cuda, Tensor.to


@dataclass
class _Pattern:
    """Which keys each query sees, in the terms of `attention`."""

    window: _Window = (None, None)
    keep: Tensor | None = None
    used_keys: int | None = None  # a static cache has empty slots after these
    shared: BlockMask | None = None  # `keep` frozen, so that all layers use one summary
    copies: dict[torch.device, _Pattern] = field(default_factory=dict)

    def on(self, device: torch.device) -> _Pattern:
        """A device map moves the mask for each layer, and those on one device share a copy."""
        if self.keep is None:
            return self
        if device not in self.copies:
            keep = self.keep.to(device)
            self.copies[device] = _Pattern(self.window, keep, self.used_keys, self.shared and BlockMask(keep).frozen())
        return self.copies[device]

    def additive(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
        (left, right), used = self.window, self.used_keys or shape[3]
        keep = torch.ones((shape[2], used), dtype=torch.bool, device=device)
        keep = keep if left is None else keep.triu(used - shape[2] - left)
        keep = keep if right is None else keep.tril(used - shape[2] + right)
        mask = torch.full(shape, torch.finfo(dtype).min, dtype=dtype, device=device)
        mask[..., :used].masked_fill_(keep if self.keep is None else keep & self.keep, 0)
        return mask


class _LazyMask(Tensor):
    """Eager attention's float mask, with no memory behind it. It is written out only if the model computes with it."""

    pattern: _Pattern
    written: Tensor | None

    @staticmethod
    def of(pattern: _Pattern, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
        # NaN, so that a read that gets past `__torch_function__` shows.
        stand_in = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
        if type(stand_in) is not Tensor:  # a fake tensor, as under torch.export, can take no other class
            return pattern.additive(stand_in.shape, dtype, stand_in.device)
        mask = stand_in.as_subclass(_LazyMask)
        mask.pattern, mask.written = pattern, None
        return mask

    def write_out(self) -> Tensor:
        if self.written is None:
            self.written = self.pattern.additive(self.shape, self.dtype, self.device)
        return self.written

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with without_subclass_overrides():
                return func(*args, **kwargs)
        # Generation and device maps pass a mask through these, most often to no effect.
        if func in _MOVES and not any(isinstance(x, cls) for x in args[1:]):
            mask = args[0]
            probe = torch.empty(0, 0, 0, 0, dtype=mask.dtype, device=mask.device)
            if (moved := func(probe, *args[1:], **kwargs)) is probe:
                return mask
            if mask.written is None and moved.dtype == mask.dtype and moved.device != mask.device:
                return cls.of(mask.pattern.on(moved.device), mask.shape, mask.dtype, moved.device)
        args, kwargs = tree_map_only(cls, cls.write_out, (args, kwargs))
        return func(*args, **kwargs)


def _mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: object = None,
    use_vmap: bool = False,
    **_: object,
) -> Tensor:
    _check_uses_interface(config)
    window, used = _window_of(mask_function, local_size), None
    if window is not None and window != (None, None):
        # `attention` lays the last query on the last key. A static cache keeps its length on the device.
        used = None if isinstance(q_offset, Tensor) else q_offset + q_length - kv_offset
        if used is None or not (used == kv_length or (0 < used < kv_length and window[1] == 0)):
            window = None
    if window is None:
        keep = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        pattern = _Pattern(keep=keep)
    else:
        keep = _real_keys(attention_mask, kv_offset, kv_length if used is None else used, batch_size)
        pattern = _Pattern(window, keep, None if used == kv_length else used)
    if keep is not None and not torch.compiler.is_compiling():
        pattern.shared = BlockMask(keep).frozen()
    return _LazyMask.of(pattern, (batch_size, 1, q_length, kv_length), dtype, device)


def _check_uses_interface(config: object) -> None:
    """For a name that was put straight into the config of a model that is already built."""
    model = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    if model is not None and ".modeling_" in model.__name__ and not hasattr(model, "ALL_ATTENTION_FUNCTIONS"):
        refuse_model(f"the model of {type(config).__name__}")


def _window_of(mask_function: Callable[..., Any], size: int | None) -> _Window | None:
    """None if no window says the same."""
    if mask_function is masking_utils.causal_mask_function:
        return None, 0
    if mask_function is masking_utils.bidirectional_mask_function:
        return None, None
    if not size or torch.compiler.is_compiling():  # which cannot look into a closure
        return None
    if _same(mask_function, masking_utils.sliding_window_causal_mask_function(size)):
        return size - 1, 0
    if _same(mask_function, masking_utils.sliding_window_bidirectional_mask_function(size)):
        return size, size
    return None


def _same(a: Any, b: Any) -> bool:
    """Whether two closures have the same code, over the same values."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        cells = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b))
        return a.__code__ is b.__code__ and _same(*cells)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(_same(x, y) for x, y in zip(a, b))
    return isinstance(a, int) and a == b


def _real_keys(padding: Tensor | None, first: int, count: int, batch_size: int) -> Tensor | None:
    """A mask `[B, 1, 1, keys]`, or None where no key is padding."""
    if padding is None:
        return None
    if padding.dim() != 2 or len(padding) < batch_size:
        raise Error(f"attention_mask has shape {tuple(padding.shape)}, but must be [{batch_size}, keys] or 4D")
    keep = masking_utils.prepare_padding_mask(padding, count, first)[:batch_size, None, None, first : first + count]
    # Tokenizers give a mask even where nothing is padded. One look at it buys every layer the faster kernels.
    if _can_be_read(keep) and keep.all():
        return None
    return keep.contiguous()


def _can_be_read(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or not has_elements(x):
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    _check_supported(module, others)
    query, key, value = _in_kernel_dtype(query, key, value)
    if len(query) == 1:  # learned queries serve the whole batch
        query = query.expand(len(key), -1, -1, -1)
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    pattern, bias = _understood(attention_mask, (query.shape[2], key.shape[2]), causal, sliding_window)
    if cu_seq_lens_q is not None and len(cu_seq_lens_q) > 2 and bias is None:
        if pattern.keep is None or pattern.keep.shape[-2] == 1:
            raise Error(
                "cu_seq_lens_q packs several sequences, but the model's mask does not keep them apart; pass"
                " position_ids that restart with each, use_cache=False and no attention_mask"
            )
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    if bias is not None:
        bias = bias.expand(*bias.shape[:-1], key.shape[2]) if bias.shape[-1] == 1 else bias
        bias = bias if bias.dtype == query.dtype else bias.float()
        bias = (bias if bias.stride(-1) == 1 else bias.contiguous())[..., : pattern.used_keys]
    if pattern.used_keys is not None:
        key, value = key[:, :, : pattern.used_keys], value[:, :, : pattern.used_keys]
    if s_aux is not None:
        sinks = s_aux.reshape(-1, 1, 1)

    out = attention(
        query,
        key,
        value,
        pattern.keep if pattern.shared is None else pattern.shared,
        bias,
        window=pattern.window,
        scale=scaling,
        softcap=softcap,
        return_lse=sinks is not None,
        dropout_p=dropout if module.training else 0.0,
    )
    if sinks is not None:  # one more score in each row's softmax, whose value is 0
        out, lse = out
        out = (out * torch.sigmoid(lse.unsqueeze(-1) - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _understood(
    mask: object, lengths: tuple[int, int], causal: bool, sliding_window: int | None
) -> tuple[_Pattern, Tensor | None]:
    """A pattern and a bias. As in eager attention, a mask says everything: the flags count only where there is none."""
    if mask is None:
        reach = sliding_window - 1 if sliding_window else None
        return _Pattern((reach, 0 if causal else reach)), None
    if isinstance(mask, _LazyMask):
        # A window means something else at other lengths. A mask that has been written out may have been changed.
        if mask.written is None and (mask.pattern.window == (None, None) or mask.shape[2:] == lengths):
            return mask.pattern, None
        return _Pattern(), mask.write_out()
    if isinstance(mask, Tensor) and mask.dtype == torch.bool:
        return _Pattern(keep=mask), None
    if isinstance(mask, Tensor) and mask.is_floating_point():
        return _Pattern(), mask
    kind = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
    raise Error(f"attention_mask is {kind}, but must be bool, where True keeps, or a float that is added to scores")


def _check_supported(module: torch.nn.Module, others: dict[str, object]) -> None:
    if others.get("output_attentions"):
        raise Error('wavegen never forms the attention weights; output_attentions needs attn_implementation="eager"')
    for name, value in others.items():
        if value is not None and name not in _HARMLESS and not name.startswith("output_"):
            raise Error(
                f"{type(module).__name__} passes `{name}` to its attention, which wavegen does not know and which may"
                ' change the result; leave it out, or use attn_implementation="eager"'
            )


def _in_kernel_dtype(*operands: Tensor) -> tuple[Tensor, ...]:
    device = operands[0].device.type
    if device != "meta" and torch.is_autocast_enabled(device):  # norms and rotary embeddings come out in f32 there
        return tuple(x.to(torch.get_autocast_dtype(device)) for x in operands)
    return operands


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
install_checks()
