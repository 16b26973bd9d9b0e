"""A linear layer whose weight is 2:4 sparse."""

from __future__ import annotations

import math
from typing import Any

import torch

from wavegen.functional import SparseMatrix, compress_2_4, prune_2_4
from wavegen.functional._autocast import autocast_dtype
from wavegen.functional._common import FLOATS, check_tensors
from wavegen.functional._matmul.sparse import check_no_gradient, sparse_product
from wavegen.functional._sparse_format import laid_out, words_for
from wavegen.ir import Error
from wavegen.ir.divided import FIRST_TWO_KEPT

_VERSION = 1
_DTYPES = (torch.float16, torch.bfloat16)


class SparseLinear(torch.nn.Module):
    """`x @ weight.T + bias`, for inference. A new one holds zeros: use `from_dense`, or load a state into it."""

    values: torch.Tensor
    metadata: torch.Tensor
    bias: torch.Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        if not all(isinstance(size, int) and size >= 0 for size in (in_features, out_features)) or in_features % 4:
            raise Error(f"features are counts, and in_features a multiple of 4; not {in_features!r}, {out_features!r}")
        if dtype not in _DTYPES:
            raise Error(f"a SparseLinear is torch.float16 or torch.bfloat16, not {dtype}; cast the layer first")
        self.in_features, self.out_features = in_features, out_features
        metadata = torch.full((out_features, words_for(in_features)), FIRST_TWO_KEPT, dtype=torch.int32, device=device)
        self.register_buffer("values", torch.zeros(out_features, in_features // 2, device=device, dtype=dtype))
        self.register_buffer("bias", torch.zeros(out_features, device=device, dtype=dtype) if bias else None)
        self.register_buffer("metadata", laid_out(metadata))

    @classmethod
    @torch.no_grad()
    def from_dense(cls, linear: torch.nn.Linear, *, prune: bool = False) -> SparseLinear:
        """A copy of a layer whose weight is 2:4 sparse already, or is to be pruned by magnitude."""
        if not isinstance(linear, torch.nn.Linear):
            raise Error(f"from_dense takes a torch.nn.Linear, not {type(linear).__name__}")
        weight, has_bias = linear.weight, linear.bias is not None
        layer = cls(weight.shape[1], weight.shape[0], has_bias, device=weight.device, dtype=weight.dtype)
        sparse = compress_2_4(prune_2_4(weight) if prune else weight)
        layer.values, layer.metadata = sparse.values, laid_out(sparse.metadata)
        if layer.bias is not None:
            layer.bias.copy_(linear.bias)
        return layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        check_no_gradient(x)
        check_tensors(FLOATS, x=x, weight=self.values)
        given, own = autocast_dtype(x), autocast_dtype(self.values)
        if given not in _DTYPES or own not in _DTYPES:
            name, dtype = ("weight", own) if given in _DTYPES else ("x", given)
            raise Error(f"{name} is {dtype}, but must be one of {', '.join(map(str, _DTYPES))}")
        if given != own:
            raise Error(f"x is {given}, but weight is {own}; cast one of them")
        if x.shape[-1:] != (self.in_features,):
            raise Error(f"the last dim of x must have {self.in_features} elements, but its shape is {tuple(x.shape)}")
        tokens = x.reshape(math.prod(x.shape[:-1]), self.in_features)
        y = sparse_product(self.values, self.metadata, tokens.T, self.bias, None, True)
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _apply(self, *args: Any, **keywords: Any) -> SparseLinear:
        """A move to another device drops the metadata's padding."""
        before = self.metadata
        super()._apply(*args, **keywords)
        if self.metadata is not before:
            self.metadata = laid_out(self.metadata)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "metadata"] = self.metadata.clone(memory_format=torch.contiguous_format)
        destination[prefix + "version"] = torch.tensor(_VERSION, device="cpu")

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        *faults: list[str],
    ) -> None:
        """The layer takes a whole, checked state or none of it: values mean nothing without their metadata."""
        keys = [prefix + name for name in ("version", "values", "metadata")]
        version, values, metadata = map(state.get, keys)
        buffers = {key: tensor for key, tensor in state.items() if key != keys[0]}
        if version is None and values is None and metadata is None:
            missing.append(keys[0])
        else:
            buffers[keys[2]] = laid_out(self._checked(state, keys, prefix + "bias").metadata)
        super()._load_from_state_dict(buffers, prefix, local_metadata, strict, missing, *faults)

    def _checked(self, state: dict[str, Any], keys: list[str], bias_key: str) -> SparseMatrix:
        version = state.get(keys[0])
        if not isinstance(version, torch.Tensor) or version.tolist() != _VERSION:
            raise Error(f"{keys[0]} is {version!r}, but this wavegen reads only version {_VERSION} of a SparseLinear")
        for key in keys[1:]:
            if key not in state:
                raise Error(f"the state lacks {key}")
        check_tensors(_DTYPES, **{key: state[key] for key in (keys[1], bias_key) if key in state})
        try:
            sparse = SparseMatrix(state[keys[1]], state[keys[2]])
        except Error as error:
            raise Error(f"cannot load {keys[1]} and {keys[2]}: {error}") from None
        if sparse.shape != (expected := (self.out_features, self.in_features)):
            raise Error(f"{keys[1]} stands for a weight of shape {tuple(sparse.shape)}, but the layer's is {expected}")
        if bias_key in state and state[bias_key].shape != expected[:1]:
            raise Error(f"{bias_key} has shape {tuple(state[bias_key].shape)}, but must have {expected[:1]}")
        return sparse
