"""Refuses the models that would take wavegen's name and then run attention of their own.

Transformers accepts any registered name for any model, and has no hook for this. So three of its methods are wrapped.
"""

from __future__ import annotations

import copy
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from types import CodeType, FunctionType
from typing import Any, NoReturn

from torch.nn import Module
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from wavegen import Error

NAME = "wavegen"
_INTERFACE_NAMES = frozenset({"ALL_ATTENTION_FUNCTIONS", "AttentionInterface"})
_WRAPPERS: tuple[type[Any], ...] = FunctionType, staticmethod, classmethod
_FRAMEWORK = re.compile(r"(torch|transformers(?!\.models\.))\b")  # where naming the interface is not using it


def refuse_model(name: str, *_: object, **__: object) -> NoReturn:
    raise Error(
        f"{name} does not use Transformers' attention interface, so it cannot run on wavegen; give it"
        ' attn_implementation="eager". For one part of a model, pass a dict by sub-config, such as'
        ' {"text_config": "wavegen", "vision_config": "eager"}'
    )


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


@cache
def _calls_interface(kind: type) -> bool:
    """Whether a layer's methods refer to it, or the functions that they refer to do."""
    pending, seen = [member for base in kind.__mro__ for member in vars(base).values()], set()
    while pending:
        member = pending.pop()
        if isinstance(member, AttentionInterface):
            return True
        function = inspect.unwrap(member) if isinstance(member, _WRAPPERS) else None
        if (
            isinstance(function, FunctionType)
            and function not in seen
            and not _FRAMEWORK.match(function.__module__ or "")
        ):
            seen.add(function)
            if (names := _names_in(function.__code__)) & _INTERFACE_NAMES:
                return True
            pending += map(function.__globals__.get, names)
    return False


def _uses_interface(model: Module) -> bool:
    kinds: set[type] = {type(layer) for layer in model.modules()}
    return any(map(_calls_interface, kinds))


def _parts(model: Module) -> Iterator[tuple[Any, list[Module]]]:
    """The model, and each model or tower with a config of its own inside it, with the layers that are in no other."""
    layers, pending = [], list(model.children())
    while pending:
        layer = pending.pop()
        config = getattr(layer, "config", None)
        if isinstance(layer, PreTrainedModel) or (isinstance(config, PreTrainedConfig) and config is not model.config):
            yield from _parts(layer)
        else:
            layers.append(layer)
            pending += layer.children()
    yield model, layers


def _check(model: Any, is_asked: Callable[[Any], bool], *, is_whole: bool) -> None:
    """A part with no attention at all, such as a convolutional tower, may have the name."""
    for part, layers in _parts(model):
        attends = any(re.search("Attention|Attn", type(layer).__name__) for layer in (part, *layers))
        if is_asked(part.config) and (attends or (is_whole and part is model)) and not _uses_interface(part):
            refuse_model(type(part).__name__)


def _is_being_built_into_another(model: Module) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__")
    owners = (frame.f_locals.get("self") for frame in frames)
    return any(isinstance(owner, PreTrainedModel) and owner is not model for owner in owners)


def _before_layers(model: Any, requested_attention: str | None, *_: object, **__: object) -> None:
    """Some models look a class of their own up by the name, in a table beside them."""
    if requested_attention != NAME:
        return
    for home in filter(None, (sys.modules.get(base.__module__) for base in type(model).__mro__)):
        for table in list(vars(home).values()):
            if type(table) is dict and isinstance(eager := table.get("eager"), type) and issubclass(eager, Module):
                table.setdefault(NAME, partial(refuse_model, eager.__name__))


def _after_layers(model: Any) -> None:
    is_whole = model.config._attn_implementation == NAME and not _is_being_built_into_another(model)
    _check(model, lambda config: config._attn_implementation == NAME, is_whole=is_whole)


def _before_switch(model: Any, attn_implementation: str | dict[str, Any], *_: object, **__: object) -> None:
    """A copy of the config takes the request first, so that a refusal changes nothing."""
    if NAME not in str(attn_implementation):
        return
    copies: dict[int, Any] = {}
    asked = copy.deepcopy(model.config, copies)
    asked._attn_implementation = attn_implementation

    def is_asked(config: Any) -> bool:
        return copies.get(id(config), asked)._attn_implementation == NAME

    _check(model, is_asked, is_whole=True)
    for part, _layers in _parts(model):
        changes = is_asked(part.config) and part.config._attn_implementation != NAME
        follows = part is not model and part.config is model.config
        if changes and not follows and isinstance(part, PreTrainedModel) and _uses_interface(part):
            if not part._can_set_attn_implementation():  # of which Transformers would only warn
                raise Error(
                    f"Transformers cannot switch the attention of a {type(part).__name__} that is already built; load"
                    ' it with attn_implementation="wavegen"'
                )


def _precede(name: str, check: Callable[..., None]) -> None:
    method = getattr(PreTrainedModel, name)

    @wraps(method)
    def checked(*args: Any, **keywords: Any) -> Any:
        check(*args, **keywords)
        return method(*args, **keywords)

    setattr(PreTrainedModel, name, checked)


def install_checks() -> None:
    _precede("get_correct_attn_implementation", _before_layers)
    _precede("post_init", _after_layers)
    _precede("set_attn_implementation", _before_switch)
