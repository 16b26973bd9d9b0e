"""`@wg.kernel`: a function that is traced, compiled and launched when it is called."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

import torch
from torch.compiler import is_dynamo_compiling

from wavegen.ir.program import PART
from wavegen.ir.source import Schedule, Signature, Traced
from wavegen.ops.context import ACTIVE, refuse
from wavegen.runtime.calling.arguments import Arguments, check_arguments, check_no_gradient, check_runnable
from wavegen.runtime.calling.fingerprint import KernelFingerprinter
from wavegen.runtime.calling.overlap import find_aliases, views_of
from wavegen.runtime.calling.plans import Plan, Plans
from wavegen.runtime.calling.signature import signature_of
from wavegen.runtime.calling.variant import Variant
from wavegen.runtime.launching.devices import launcher_for, multiprocessors, target_for
from wavegen.runtime.memo import Memo
from wavegen.runtime.saving.exporting import EXPORTER
from wavegen.runtime.torch_link.eager import is_watched
from wavegen.runtime.torch_link.internals import HANDED_TO_DYNAMO, hand_to_dynamo, run_by_dynamo, traced_local
from wavegen.schedule.choosing.lengths import with_fewer_alignments
from wavegen.simulator import active_simulation
from wavegen.targets import Target, find_target

from .compiled import Compiled
from .definition import Definition
from .options import Tiles, chosen_options, configured, with_tiles
from .parameters import Parameters
from .snapshots import Snapshot, constant_key
from .torch_op import Backward, KernelOp, Returns
from .torch_op.bare_kernel import launch_as_op
from .unchanging import Unchanging

if TYPE_CHECKING:
    from wavegen.schedule.choosing.chooser import Chooser

_REMEMBERED_VARIANTS = 256
_REMEMBERED_SHAPES = 1024


class Kernel(Definition, Unchanging):
    """Call it with torch tensors, on the CPU or a CUDA device. It compiles on first use."""

    def __init__(self, function: Callable[..., Any], parameters: Parameters, schedule: Schedule) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(function, parameters, schedule)
        self._fingerprinter = KernelFingerprinter(parameters.positional)
        self._configured: Memo[Kernel] = Memo(_REMEMBERED_VARIANTS)
        self._variants: Memo[Variant] = Memo(_REMEMBERED_VARIANTS)
        self._choosers: Memo[Chooser] = Memo(_REMEMBERED_VARIANTS)
        self._plans: Memo[tuple[Snapshot, Plans]] = Memo(_REMEMBERED_SHAPES)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name, as a function is. One that `configure` made is its function's name and its schedule."""
        name, named = self._function.__qualname__, sys.modules.get(self._function.__module__)
        for part in name.split("."):
            named = getattr(named, part, None)
        if named is self:
            return name
        # A decorator has given the function's name to what it made of it.
        owner = named._kernel if isinstance(named, KernelOp) else named
        source = named if isinstance(owner, Kernel) and owner._function is self._function else self._function
        return _unpickled, (source, chosen_options(self._schedule))

    def __call__(self, /, *args: Any, **keywords: Any) -> None:
        if len(args) != len(self._parameters.positional):
            args, keywords = self._parameters.by_position(args, keywords)
        if is_watched():
            export = None if is_dynamo_compiling() else EXPORTER.get()
            return (export or launch_as_op)(self, args, keywords)
        try:
            key, addresses, scalar_bits = self._fingerprint(args, keywords)
            snapshot, plans = self._plans[key]
            plan = plans.by_placement[plans.placement(addresses)] if snapshot.holds() else None
        except Exception:  # a new call or a bad one: the checks tell which, and have the better words
            plan = None
        if plan is None:
            plan, scalar_bits = self._check_and_plan(args, keywords)
        plan.launch(args, scalar_bits)

    def configure(self, *, grid: Tiles = None, loop: Tiles = None, **options: int | bool | None) -> Kernel:
        """The same kernel under another schedule. On a GPU, what is given here is met or refused.

        `grid` and `loop` change the tiles of the dims that they name. `waves`, `stages`, `cluster`, `splits` and `band`
        take an int. `producer`, `pipeline`, `turns`, `persistent`, `balance`, `staged_writes`, `ranges`, `skip`,
        `interior`, `lane_sums` and `workspace` take a bool. None hands a choice back to the compiler.
        """
        schedule = configured(self._schedule, grid, loop, options)
        return _in_graph(self, chosen_options(schedule)) if is_dynamo_compiling() else self._with_schedule(schedule)

    def compile(self, /, *args: Any, target: str | Target | None = None, **keywords: Any) -> Compiled:
        """Each stage's text for these arguments. It needs no GPU, and meta tensors will do."""
        args, keywords = self._parameters.by_position(args, keywords)
        constants = self._parameters.constants(keywords)
        arguments = check_arguments(self._parameters.positional, args)
        chosen = default_target(arguments.device) if target is None else find_target(target)
        return Compiled(self._specialised(arguments, constants, chosen), arguments, self._parameters.plain_defaults())

    def as_op(
        self,
        name: str,
        *,
        returns: Returns = (),
        updates: str | Sequence[str] = (),
        backward: Backward | None = None,
        constants: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        """This kernel as the `torch.library` op `name`, "namespace::op", which `torch.compile` and `export` can trace.

        The op makes the tensors that `returns` names, and gives them back; a dict names their dtypes too. It takes the
        kernel's other arguments, and may write to those in `updates`. `backward` takes the results' gradients and
        then all the kernel's arguments, and gives a dict of gradients by name.
        """
        return KernelOp(self, name, returns, updates, backward, constants or {})

    def _with_schedule(self, schedule: Schedule) -> Kernel:
        return self._configured.get_or_make(schedule, lambda: Kernel(self._function, self._parameters, schedule))

    def _fingerprint(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Hashable, list[int], bytes]:
        simulation = active_simulation()
        key: list[Hashable] = [simulation and (simulation.target, simulation.multiprocessors)]
        addresses, scalar_bits = self._fingerprinter.read(args, key)
        for name in keywords:
            key += name, constant_key(keywords[name])
        return tuple(key), addresses, scalar_bits

    def _check_and_plan(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Plan, bytes]:
        if ACTIVE.get() is not None:
            raise refuse("a kernel cannot call another; put what they share in a plain Python function")
        constants = self._parameters.constants(keywords)
        arguments = check_arguments(self._parameters.positional, args)
        check_runnable(arguments)
        snapshot = self._parameters.snapshots.current(constants)
        traced = self._trace(arguments, constants)
        check_no_gradient(arguments, traced.written)
        variant = self._variant_to_launch(args, arguments, constants, default_target(arguments.device))
        plan = Plan(variant, arguments, active_simulation() if arguments.device.type == "cpu" else None)
        key, addresses, scalar_bits = self._fingerprint(args, keywords)
        known = self._plans.get(key)
        plans = known[1] if known and known[0] is snapshot else Plans(arguments, traced.written)
        self._plans.put(key, (snapshot, plans))
        return plans.by_placement.get_or_make(plans.placement(addresses), lambda: plan), scalar_bits

    def _variant_to_launch(
        self, args: tuple[Any, ...], arguments: Arguments, constants: dict[str, Any], target: Target
    ) -> Variant:
        """A tuned kernel runs its candidates here."""
        return self._specialised(arguments, constants, target)

    def _specialised(self, arguments: Arguments, constants: dict[str, Any], target: Target) -> Variant:
        traced = self._trace_for(arguments, constants, target)
        arguments.sizes.pop(PART, None)  # which another schedule may have left there
        signature = self._signature(arguments, traced, target)
        if self._schedule.open_dims:
            chooser = self._chooser(traced, signature, machine_for(arguments.device, target))
            choice, parts = chooser.choose(arguments.sizes)
            arguments.sizes.update({PART: parts} if parts else {})
            traced = self._with_units(traced, arguments, constants, (dim for dim, tile in choice.tiles if tile == 1))
            signature = replace(self._signature(arguments, traced, target), choice=choice)
        if len(traced.loops) > 1 and traced.grid and not target.serial:
            from wavegen.schedule.choosing.caching import fitted_to_cache  # it loads some of the passes

            machine, sizes = machine_for(arguments.device, target), arguments.sizes
            choice, parts = fitted_to_cache(traced, signature, self._schedule, machine, sizes, sizes.get(PART))
            sizes.update({PART: parts} if parts else {})
            signature = replace(signature, choice=choice)
        launcher = launcher_for(torch.device("cuda" if target.backend == "cuda" else "cpu"))
        return self._variants.get_or_make(
            (traced.graph, signature, target, launcher),
            lambda: Variant(traced, signature, self._schedule, target, launcher),
        )

    def _signature(self, arguments: Arguments, traced: Traced, target: Target) -> Signature:
        signature = signature_of(arguments, traced, find_aliases(views_of(arguments.tensors), traced), target)
        return with_fewer_alignments(signature, traced, arguments.sizes) if self._schedule.open_dims else signature

    def _chooser(self, traced: Traced, signature: Signature, machine: Target) -> Chooser:
        from wavegen.schedule.choosing.chooser import Chooser  # it loads some of the passes

        return self._choosers.get_or_make(
            (traced.graph, signature, machine), lambda: Chooser(traced, signature, self._schedule, machine)
        )


def _unpickled(source: Any, options: dict[str, Any]) -> Kernel:
    owner = source._kernel if isinstance(source, KernelOp) else source
    if isinstance(owner, Kernel):
        return owner._with_schedule(Schedule(**options))
    return Kernel(source, Parameters(source), Schedule(**options))


def _in_graph(kernel: Kernel, options: dict[str, Any]) -> Kernel:
    return getattr(HANDED_TO_DYNAMO, _configure_for_dynamo())


@run_by_dynamo
def _configure_for_dynamo() -> str:
    return hand_to_dynamo(traced_local("kernel")._with_schedule(Schedule(**traced_local("options"))))


def default_target(device: torch.device) -> Target:
    if device.type != "cuda" and (simulation := active_simulation()):
        return simulation.target
    if device.type == "meta":
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return target_for(device)


def machine_for(device: torch.device, target: Target) -> Target:
    """The target, with as many multiprocessors as the device or the simulation that stands for it."""
    if device.type != "cuda" and (simulation := active_simulation()) and simulation.target.name == target.name:
        return replace(target, multiprocessors=simulation.multiprocessors)
    if target.serial or device.type == target.backend:
        return replace(target, multiprocessors=multiprocessors(torch.device("cpu") if target.serial else device))
    return target


@overload
def kernel(function: Callable[..., Any], /, *, grid: Tiles = None, loop: Tiles = None) -> Kernel: ...
@overload
def kernel(*, grid: Tiles = None, loop: Tiles = None) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, *, grid: Tiles = None, loop: Tiles = None) -> Any:
    """Make a function a kernel. `grid` spreads dims over workgroups and `loop` leaves them to `wg.iterate`.

    Both map dims to tiles, which shrink to fit a target. The compiler chooses a tile that is None. A dim in neither is
    held whole.
    """
    schedule = with_tiles(Schedule(), grid, loop)

    def decorate(function: Callable[..., Any]) -> Kernel:
        return Kernel(function, Parameters(function), schedule)

    return decorate if function is None else decorate(function)
