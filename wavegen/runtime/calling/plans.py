"""What is remembered of a checked call, so that the next one like it only launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from struct import Struct
from typing import Any

import torch
from torch.autograd.graph import increment_version

from wavegen import simulator
from wavegen.ir import Interface, ScalarSlot, Summary, boolean
from wavegen.ir.program import DRAWS
from wavegen.ops.context import listed, refuse
from wavegen.runtime.block_mask import BlockMask
from wavegen.runtime.launching.devices import multiprocessors
from wavegen.runtime.launching.launcher import Prepared
from wavegen.runtime.launching.packing import MAX_WORKGROUPS
from wavegen.runtime.memo import Memo
from wavegen.runtime.torch_link.eager import needs_gradient

from .arguments import Arguments
from .marks import is_overwritten, mark_writes
from .overlap import pairs_at_risk, views_of
from .signature import meaningful_strides
from .tape import RECORDING, Tape, new_tensor
from .variant import Variant
from .workspaces import Workspaces, with_workspaces

_REMEMBERED_PLACEMENTS = 64
_REMEMBERED_SCALARS = 16

_Scalar = tuple[int, int, type]  # its slot's number, its argument's place, and float or int


class Plans:
    """The plans for one fingerprint. They differ in where tensors whose address ranges meet lie from one another."""

    def __init__(self, arguments: Arguments, written: frozenset[str]) -> None:
        views, order = views_of(arguments.tensors), list(arguments.tensors)
        self._pairs = [
            (order.index(a), order.index(b), -views[b].span, views[a].span) for a, b in pairs_at_risk(views, written)
        ]
        self.by_placement: Memo[Plan] = Memo(_REMEMBERED_PLACEMENTS)

    def placement(self, addresses: list[int]) -> tuple[int, ...]:
        near: tuple[int, ...] = ()
        for first, second, low, high in self._pairs:
            if low < addresses[second] - addresses[first] < high:
                near += first, second, addresses[second] - addresses[first]
        return near


class Plan:
    """Launches a variant on tensors of one geometry. It holds no tensor alive."""

    def __init__(self, variant: Variant, arguments: Arguments, simulation: simulator.Simulation | None) -> None:
        places = {parameter.name: place for place, parameter in enumerate(arguments.parameters)}
        self._variant, self._device, self._simulated = variant, arguments.device, simulation is not None
        self._written = [places[name] for name in variant.traced.written]
        self._prepared: Memo[Prepared] = Memo(_REMEMBERED_SCALARS)
        is_first = not variant.signature.launch
        self._to_mark = places if is_first and needs_gradient(*arguments.tensors.values()) else None
        self._workgroups = 0
        if not all(arguments.sizes[dim] for dim in variant.traced.grid):
            return
        interface = variant.stages().program.interface if simulation else variant.built()[0]
        self._workspaces = None
        if is_first and interface.parts > 1:
            arguments = with_workspaces(arguments, interface)
            places = {parameter.name: place for place, parameter in enumerate(arguments.parameters)}
            self._workspaces = Workspaces(arguments, interface)
        self._later = [Plan(later, arguments, simulation) for later in variant.later_launches(interface)]
        _check_grid(interface, arguments)
        parallel = simulation.multiprocessors if simulation else multiprocessors(self._device)
        self._workgroups = interface.workgroups(arguments.sizes, parallel)
        # Where each workgroup has one tile, none is drawn.
        self._draws = self._workgroups < replace(interface, persistent=False).workgroups(arguments.sizes, 1)
        has_counter = any(slot.name == DRAWS for slot in interface.tensors)
        self._counter_like = torch.empty(0, dtype=torch.int32, device=self._device) if has_counter else None
        places = places | {DRAWS: -1}
        sources = [slot.summary.mask if slot.summary else slot.name for slot in interface.tensors]
        self._interface, self._tensors = interface, [places[name] for name in sources]
        self._masks = [
            (number, slot.summary)
            for number, (name, slot) in enumerate(zip(sources, interface.tensors))
            if name in arguments.block_masks
        ]
        self._scalars: list[float] = [_geometry(slot, arguments) for slot in interface.scalars]
        self._values: list[_Scalar] = [
            (number, places[slot.name], float if slot.dtype.is_float else int)
            for number, slot in enumerate(interface.scalars)
            if slot.kind == "value"
        ]

    def launch(self, args: Sequence[Any], scalar_bits: bytes) -> None:
        if self._to_mark:
            traced = self._variant.traced
            whole = [name for name in traced.written if is_overwritten(traced, name)]
            named = {name: args[place] for name, place in self._to_mark.items()}
            mark_writes(traced.graph.name, named, traced.written, whole)
        if not self._workgroups:
            return
        if self._workspaces:
            args = (*args, *self._workspaces.new())
        given = args if self._counter_like is None else (*args, new_tensor(self._counter_like, (1,), zeros=self._draws))
        tensors = [given[place] for place in self._tensors]
        if self._masks:
            masks = {tensors[number]: BlockMask._of(tensors[number]) for number, _ in self._masks}
            for number, summary in self._masks:
                tensors[number] = masks[tensors[number]]._slot(summary)
        prepared = self._prepared.get(scalar_bits) or self._prepare(args, tensors, scalar_bits)
        prepared(tensors)
        if tape := RECORDING.get():
            self._record(tape, args, prepared, tensors)
        # So that autograd notices if it had saved one of them.
        increment_version([args[place] for place in self._written])
        for plan in self._later:
            plan.launch(args, scalar_bits)

    def _record(self, tape: Tape, args: Sequence[Any], prepared: Prepared, tensors: list[torch.Tensor]) -> None:
        places = {
            number: tape.add(partial(_mask_slot, mask.shape, summary), tape.place_at(mask), tensors[number])
            for number, summary in self._masks
            if not tape.has_tensor_at(tensors[number])
            for mask in [args[self._tensors[number]]._like]
        }
        sources = [places.get(number) or tape.place_at(x) for number, x in enumerate(tensors)]
        slots = self._interface.scalars
        if varying := [value for value in self._values if slots[value[0]].name in tape.scalars]:
            launch = self._with_any_scalars(args, tensors, varying, prepared)
            tape.add_launch(launch, [*sources, *(tape.scalars[slots[number].name] for number, _, _ in varying)])
        else:
            tape.add_launch(prepared, sources)

    def _with_any_scalars(
        self, args: Sequence[Any], tensors: list[torch.Tensor], varying: Sequence[_Scalar], prepared: Prepared
    ) -> Callable[[Sequence[Any]], None]:
        """A launch that takes these scalars after its tensors. A tape may give it other views, so it keeps shapes."""
        first, count = self._all_scalars(args, tensors), len(tensors)
        shapes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors]
        slots, launcher = self._interface.scalars, self._variant.launcher(self._device)
        codes = ("d" if kind is float else "?" if slots[at].dtype is boolean else "q" for at, _, kind in varying)
        pack, known = Struct("".join(codes)).pack, Memo[Prepared](_REMEMBERED_SCALARS)
        known.put(pack(*(args[place] for _, place, _ in varying)), prepared)

        def launch(given: Sequence[Any]) -> None:
            if (found := known.get(bits := pack(*given[count:]))) is None:
                scalars = first.copy()
                for (number, _, kind), value in zip(varying, given[count:]):
                    scalars[number] = kind(value)
                known.put(bits, found := launcher.prepare(shapes, scalars, self._workgroups))
            found(given[:count])

        return launch

    def _all_scalars(self, args: Sequence[Any], tensors: list[torch.Tensor]) -> list[float]:
        scalars = self._scalars.copy()
        for number, place, kind in self._values:
            scalars[number] = kind(args[place])
        tables = {slot.name: tensor for slot, tensor in zip(self._interface.tensors, tensors) if slot.summary}
        for number, scalar in enumerate(self._interface.scalars if tables else ()):
            if scalar.kind == "stride" and scalar.name in tables:  # it follows from the mask's shape and strides
                scalars[number] = meaningful_strides(tables[scalar.name])[scalar.axis]
        return scalars

    def _prepare(self, args: Sequence[Any], tensors: list[torch.Tensor], scalar_bits: bytes) -> Prepared:
        scalars = self._all_scalars(args, tensors)
        if self._simulated:
            return lambda tensors: self._simulate(tensors, scalars)
        launcher = self._variant.launcher(self._device)
        return self._prepared.get_or_make(scalar_bits, lambda: launcher.prepare(tensors, scalars, self._workgroups))

    def _simulate(self, tensors: Sequence[torch.Tensor], scalars: list[float]) -> None:
        simulation, program = simulator.active_simulation(), self._variant.stages().program
        assert simulation is not None
        simulation.counts.update(simulator.run(program, simulation.target, tensors, scalars, self._workgroups))


def _mask_slot(shape: torch.Size, summary: Summary | None, mask: BlockMask | torch.Tensor) -> torch.Tensor:
    """A replay may be given a mask as a BlockMask, or as its tensor."""
    if summary:
        return BlockMask._of(mask)._expanded(shape)._slot(summary)
    return mask._slot(None) if isinstance(mask, BlockMask) else mask


def _geometry(slot: ScalarSlot, arguments: Arguments) -> int:
    if slot.kind == "stride" and slot.name in arguments.tensors:
        return meaningful_strides(arguments.tensors[slot.name])[slot.axis]
    return arguments.sizes[slot.name] if slot.kind == "size" else 0


def _check_grid(interface: Interface, arguments: Arguments) -> None:
    """A persistent kernel launches few workgroups, but counts its pieces of work as the others count theirs."""
    workgroups = replace(interface, persistent=False).workgroups(arguments.sizes, 1)
    if workgroups > MAX_WORKGROUPS:
        dims = listed([f"{dim}={arguments.sizes[dim]}" for dim, _ in interface.grid])
        raise refuse(f"the grid {dims} needs {workgroups} workgroups, over the limit of 2**31 - 1; use larger tiles")
