"""The PTX of each NVIDIA record in `targets/instructions.py`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from wavegen.ir import Node
from wavegen.targets import instructions as isa
from wavegen.targets.instructions import RECORD

from .arithmetic import element_name
from .ptx import Assembler, braces
from .writer import Ssa, length_of, shaped

# ptxas reorders freely within a basic block, and would start one with the wait that a pin is meant to hold back.
# A loop that never repeats ends the block.
_END_OF_BLOCK = (
    "{ .reg .pred idle; .reg .b32 lanes; "
    "again: activemask.b32 lanes; setp.eq.b32 idle, lanes, 0; @idle bra.uni again; }"
)
_FACTOR_TYPES = {
    "i8": "s8",
    "u8": "u8",
    "f8e4m3": "e4m3",
    "f8e5m2": "e5m2",
    "f16": "f16",
    "bf16": "bf16",
    "f32": "tf32",
}


def _renewal(words: int) -> str:
    selects = " ".join(f"selp.b32 ${word}, 0, ${word}, idle;" for word in range(words))
    return f"{{ .reg .pred idle; .reg .b32 lanes; activemask.b32 lanes; setp.eq.b32 idle, lanes, 0; {selects} }}"


def _matrices(record: isa.LoadMatrix | isa.StoreMatrix) -> str:
    return f"sync.aligned.m8n8.x{record.count}{'.trans' if record.transpose else ''}.shared.b16"


def _product_suffixes(record: isa.MmaSync | isa.Wgmma) -> tuple[int, str, str]:
    """The instruction's k, its accumulator's type, and its operands' types."""
    factor = _FACTOR_TYPES[record.dtype.name]
    depth = (64 if record.sparse else 32) // record.dtype.bytes
    return depth, "f32" if record.dtype.is_float else "s32", f"{factor}.{factor}"


def _without_operands(record: isa.Instruction) -> str | None:
    match record:
        case isa.WgmmaCommit():
            return "wgmma.commit_group.sync.aligned;"
        case isa.CopyCommit():
            return "cp.async.commit_group;"
        case isa.CopyWait(pending):
            return f"cp.async.wait_group {pending};"
        case isa.ProxyFence():
            return "fence.proxy.async.shared::cta;"
        case isa.MbarrierInitFence():
            return "fence.mbarrier_init.release.cluster;"
        case isa.WaveSync():
            return "bar.warp.sync 0xffffffff;"
        case isa.ClusterSync():
            return "barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned;"
        case isa.SetRegisters(count, more):
            return f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};"
    return None


@dataclass(frozen=True)
class InstructionEmitter:
    assembler: Assembler
    shared_base: Ssa
    maps: Sequence[Ssa]
    tensors: Sequence[Ssa]
    elements: Sequence[str]  # of each tensor

    def emit(self, node: Node, operands: Sequence[Ssa]) -> Sequence[Ssa] | None:
        """The instruction's results, or None if PTX has no such instruction."""
        record = node[RECORD]
        if text := _without_operands(record):
            return self.assembler.run(text)
        if self.copy(record, operands) or self.synchronise(record, operands):
            return []
        return self.compute(node, operands)

    def shared(self, offset: Ssa) -> Ssa:
        return self.assembler.writer.value("arith.addi", [self.shared_base, offset])

    def compute(self, node: Node, operands: Sequence[Ssa]) -> Sequence[Ssa] | None:
        assembler = self.assembler
        match record := node[RECORD]:
            case isa.Wgmma():
                return [self.wgmma(record, *operands)]
            case isa.WgmmaFence():
                # Tying them to the fence itself would let LLVM put the copies that it needs after it.
                pinned = assembler.pin("", operands) if operands else []
                assembler.run("wgmma.fence.sync.aligned;")
                return pinned
            case isa.WgmmaWait(pending):
                return assembler.pin(f"wgmma.wait_group.sync.aligned {pending};", operands)
            case isa.Pin(renews):
                words = sum(value.length * value.dtype.bytes for value in node.inputs) // 4
                return assembler.pin(_renewal(words) if renews else _END_OF_BLOCK, operands)
            case isa.MmaSync():
                return [self.mma_sync(record, operands)]
            case isa.LoadMatrix(count):
                text = f"ldmatrix.{_matrices(record)} {braces(0, count)}, [${count}];"
                loaded = assembler.run(text, [self.shared(operands[0])], results=["i32"] * count)
                element = "i8" if node.result.dtype.bytes == 1 else element_name(node.result.dtype)
                return [assembler.assemble(loaded, shaped(element, node.result.length))]
            case isa.StoreMatrix(count):
                value, offset = operands
                text = f"stmatrix.{_matrices(record)} [$0], {braces(1, count)};"
                return assembler.run(text, [self.shared(offset), *assembler.registers(value)])
            case isa.LoadFromCluster():
                (offset, rank), count = operands, node.result.length
                load = f"ld.shared::cluster{f'.v{count}' if count > 1 else ''}.f32 {braces(0, count)}, [remote];"
                text = f"{{ .reg .b32 remote; mapa.shared::cluster.u32 remote, ${count}, ${count + 1}; {load} }}"
                return [
                    assembler.writer.join(assembler.run(text, [self.shared(offset), rank], results=["f32"] * count))
                ]
        return None

    def mma_sync(self, record: isa.MmaSync, operands: Sequence[Ssa]) -> Ssa:
        a, b, *metadata, accumulator = map(self.assembler.registers, operands)
        depth, total, factors = _product_suffixes(record)
        name = f"mma{'.sp' * record.sparse}.sync.aligned.m16n8k{depth}.row.col.{total}.{factors}.{total}"
        last = 8 + len(b)
        text = f"{name} {braces(0, 4)}, {braces(4, 4)}, {braces(8, len(b))}, {braces(last, 4)}"
        text += f", ${last + 4}, 0;" if metadata else ";"
        inputs = [register for group in (a, b, accumulator, *metadata) for register in group]
        return self.assembler.writer.join(self.assembler.run(text, inputs, results=[str(accumulator[0].type)] * 4))

    def wgmma(self, record: isa.Wgmma, a: Ssa, b: Ssa, *rest: Ssa) -> Ssa:
        assembler, count, is_float = self.assembler, record.n // 2, record.dtype.is_float
        metadata, accumulator = rest[: record.sparse], rest[record.sparse :]
        tied = assembler.registers(*accumulator) if accumulator else []
        left, first = assembler.registers(a), count + len(tied)
        in_registers = length_of(a) > 1
        transposes = [record.transpose_b] if in_registers else [record.transpose_a, record.transpose_b]
        scales = [1, 1] if is_float else []  # of A and B
        immediates = [bool(accumulator), *scales, *(transposes if record.dtype.bytes == 2 else [])]
        fields = [braces(0, count), braces(first, len(left)) if in_registers else f"${first}", f"${first + len(left)}"]
        fields += [f"${first + len(left) + 1}", "0"] if metadata else []
        depth, total, factors = _product_suffixes(record)
        name = f"wgmma.mma_async{'.sp' * record.sparse}.sync.aligned.m64n{record.n}k{depth}.{total}.{factors}"
        text = f"{name} {', '.join([*fields, *(str(int(number)) for number in immediates)])};"
        fresh = [] if accumulator else ["f32" if is_float else "i32"] * count
        return assembler.writer.join(assembler.run(text, [*left, b, *metadata], results=fresh, tied=tied))

    def copy(self, record: isa.Instruction, operands: Sequence[Ssa]) -> bool:
        assembler, writer = self.assembler, self.assembler.writer
        match record:
            case isa.CopyAsync(tensor):
                offset, position, predicate = operands
                source = writer.advance(self.tensors[tensor], position, self.elements[tensor])
                size = writer.select(predicate, writer.constant(16, "i32"), writer.constant(0, "i32"))
                assembler.run("cp.async.cg.shared.global [$0], [$1], 16, $2;", [self.shared(offset), source, size])
            case isa.CopyArrive():
                assembler.run("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", [self.shared(operands[0])])
            case isa.TmaLoad(map, multicast):
                offset, barrier, *coordinates = operands
                rank = len(coordinates)
                name = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
                places = f"[$0], [$2, {braces(3, rank)}], [$1]"
                inputs = [self.shared(offset), self.shared(barrier), self.maps[map], *coordinates]
                if multicast:
                    name, places = f"{name}.multicast::cluster", f"{places}, ${len(inputs)}"
                    inputs.append(writer.constant(multicast, "i16"))
                assembler.once(f"@leader {name} {places};", inputs)
            case isa.TmaStore(map, add):
                offset, *coordinates = operands
                rank = len(coordinates)
                name = f"cp{'.reduce' * add}.async.bulk.tensor.{rank}d.global.shared::cta{'.add.tile' * add}"
                store = f"{name}.bulk_group [$1, {braces(2, rank)}], [$0];"
                inputs = [self.shared(offset), self.maps[map], *coordinates]
                assembler.once(f"@leader {store} @leader cp.async.bulk.commit_group;", inputs)
            case isa.TmaStoreWait(pending):
                assembler.once(f"@leader cp.async.bulk.wait_group.read {pending};")
            case isa.PrefetchMap(map):
                assembler.once("@leader prefetch.tensormap [$0];", [self.maps[map]])
            case _:
                return False
        return True

    def synchronise(self, record: isa.Instruction, operands: Sequence[Ssa]) -> bool:
        assembler = self.assembler
        match record:
            case isa.MbarrierInit(arrivals):
                assembler.once(f"@leader mbarrier.init.shared::cta.b64 [$0], {arrivals};", [self.shared(operands[0])])
            case isa.MbarrierExpect(size):
                text = f"@leader mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};"
                assembler.once(text, [self.shared(operands[0])])
            case isa.MbarrierArrive(cluster):
                barrier, predicate = operands
                arrive = "@leader mbarrier.arrive.shared::cta.b64 _, [$0];"
                if cluster > 1:
                    arrive = ".reg .b32 remote; " + " ".join(
                        f"mapa.shared::cluster.u32 remote, $0, {rank}; "
                        "@leader mbarrier.arrive.shared::cluster.b64 _, [remote];"
                        for rank in range(cluster)
                    )
                assembler.once(f"and.pred leader, leader, $1; {arrive}", [self.shared(barrier), predicate])
            case isa.MbarrierWait():
                barrier, parity = operands
                attempt = "mbarrier.try_wait.parity.shared::cta.b64 ready, [$0], $1;"
                text = f"{{ .reg .pred ready; again: {attempt} @!ready bra.uni again; }}"
                assembler.run(text, [self.shared(barrier), parity])
            case isa.NamedBarrier(threads, wait):
                assembler.run(f"bar.{'sync' if wait else 'arrive'} $0, {threads};", operands)
            case _:
                return False
        return True
