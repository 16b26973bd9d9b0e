"""A whole Llama-shaped model from Transformers, with our attention and with SDPA."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from .case import Result
from .timing import Race, race_on_device

# The layers of Llama 3 8B. An eighth of them, with an eighth of its vocabulary, leaves attention its share of the time.
_LLAMA = dict(
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    num_hidden_layers=4,
    vocab_size=16000,
    max_position_embeddings=16384,
)
_TOLERANCE = 0.1  # of a result's norm: two bf16 models differ by a few percent, and a wrong mask by far more


@dataclass(frozen=True)
class ModelCase:
    training: bool  # the forward and the backward pass, with no optimiser
    batch: int
    length: int
    padded: bool = False  # on the right, by up to half the length
    shape: dict[str, int] = field(default_factory=_LLAMA.copy)
    device: str = "cuda"
    race: Race = race_on_device

    @property
    def name(self) -> str:
        return f"{'training' if self.training else 'prefill'} {self.batch}x{self.length}{' padded' * self.padded}"

    def warm(self) -> None:
        """Cases warm up side by side, so this takes one thin layer. Its attention is the same."""
        model = self._model("wavegen", num_hidden_layers=1, intermediate_size=64, vocab_size=64)
        self._step(model, *self._inputs(model))

    def measure(self) -> list[Result]:
        models = self._model("wavegen"), self._model("sdpa")
        inputs = self._inputs(models[0])
        ours, peer = (partial(self._step, model, *inputs) for model in models)
        for actual, expected in zip(ours(), peer(), strict=True):
            error = (actual.float() - expected.float()).norm() / expected.float().norm()
            if not error <= _TOLERANCE:
                raise ValueError(f"wrong result: it differs from SDPA's by {error:.3g} of its norm")
        seconds, peer_seconds = self.race([ours, peer])
        return [Result(self.name, seconds, peer_seconds)]

    def _model(self, attention: str, **changes: int) -> Any:
        import wavegen.transformers  # noqa: F401, I001  # an extra, which the other groups do without
        from transformers import AutoModelForCausalLM, LlamaConfig

        torch.manual_seed(0)
        config, dtype = LlamaConfig(**self.shape | changes), torch.bfloat16 if self.device == "cuda" else torch.float32
        with torch.device(self.device):
            model = AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)
        return model.train(self.training)

    def _inputs(self, model: Any) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
        """Tokens, the mask and labels."""
        ids = torch.randint(model.config.vocab_size, (self.batch, self.length), device=self.device)
        if not self.padded:
            return ids, None, ids
        lengths = torch.linspace(self.length // 2, self.length, self.batch, device=self.device)
        real = torch.arange(self.length, device=self.device) < lengths[:, None]
        return ids, real, ids.masked_fill(~real, -100)

    def _step(
        self, model: Any, ids: torch.Tensor, real: torch.Tensor | None, labels: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        if self.training:
            return torch.autograd.grad(model(ids, real, labels=labels, use_cache=False).loss, list(model.parameters()))
        with torch.no_grad():
            return (model(ids, real, use_cache=True, logits_to_keep=1).logits,)


CASES = [
    ModelCase(training, *size)
    for training in (False, True)
    for size in ((8, 2048), (2, 8192), (1, 16384), (8, 2048, True))
]
