"""Inline PTX."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from .writer import Ssa, Writer, element_of, length_of, shaped

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "f32": "f", "!llvm.ptr": "l", "!llvm.ptr<1>": "l"}
_NARROW_BYTES = {"i8": 1, "i16": 2, "f16": 2, "bf16": 2}


def braces(first: int, count: int) -> str:
    """Consecutive operands as a PTX vector."""
    return "{" + ", ".join(f"${number}" for number in range(first, first + count)) + "}"


class Assembler:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.texts: set[str] = set()  # all that it has written

    def run(
        self, text: str, inputs: Sequence[Ssa] = (), *, results: Sequence[str] = (), tied: Sequence[Ssa] = ()
    ) -> list[Ssa]:
        """Inline PTX that keeps its place among all other effects.

        It gives either fresh `results` or the `tied` registers, updated in place. The text numbers what it gives
        first, then `tied` once more, then `inputs`.
        """
        writer = self.writer
        self.texts.add(text)
        types = list(results) or [str(register.type) for register in tied]
        constraints = [f"={_CONSTRAINTS[type]}" for type in types] + [str(number) for number in range(len(tied))]
        constraints += [_CONSTRAINTS[str(value.type)] for value in inputs] + ["~{memory}"]
        returned = [f"!llvm.struct<({', '.join(types)})>"] if len(types) > 1 else types
        call = writer.op(
            "llvm.inline_asm",
            [*tied, *inputs],
            returned,
            asm_string=ir.StringAttr.get(text),
            constraints=ir.StringAttr.get(",".join(constraints)),
            has_side_effects="unit",
            convergent="unit",
        )
        if len(types) <= 1:
            return list(call.results)
        fields = [call.result]
        return [
            writer.value("llvm.extractvalue", fields, type, position=f"array<i64: {index}>")
            for index, type in enumerate(types)
        ]

    def once(self, text: str, inputs: Sequence[Ssa] = ()) -> None:
        """PTX in which the predicate `leader` holds in one lane. With `elect`, ptxas knows that it is only one."""
        self.run(f"{{ .reg .pred leader; elect.sync _|leader, 0xffffffff; {text} }}", inputs)

    def registers(self, value: Ssa) -> Sequence[Ssa]:
        """A value as PTX holds it, with narrow numbers packed into words. No register is a single byte."""
        length, size = length_of(value), _NARROW_BYTES.get(str(element_of(value.type)))
        if size and length * size % 4 == 0:
            value = self.writer.reinterpret(value, shaped("i32", length * size // 4))
        elif size == 2:
            value = self.writer.reinterpret(value, shaped("i16", length))
        elif size:
            value = self.writer.convert("arith.extui", value, "i16")
        return self.writer.split(value)

    def assemble(self, registers: Sequence[Ssa], type: object) -> Ssa:
        """The inverse of `registers`."""
        value = self.writer.join(registers)
        if str(registers[0].type) == "i16" and str(type).rstrip(">").endswith("i8"):
            value = self.writer.convert("arith.trunci", value, "i8")
        return self.writer.reinterpret(value, type)

    def pin(self, text: str, values: Sequence[Ssa]) -> list[Ssa]:
        """Run `text` with the values tied through it, so that LLVM moves neither their making nor their use across."""
        groups = [self.registers(value) for value in values]
        pinned = iter(self.run(text, tied=[register for group in groups for register in group]))
        return [self.assemble([next(pinned) for _ in group], value.type) for group, value in zip(groups, values)]
