"""`wavegen report`, short of a browser."""

import itertools
import re
import shutil
from collections import Counter

import pytest
import torch
from command import GEMM, complaint, output
from support import meta
from tiled_examples import attention

from wavegen.cli import listings
from wavegen.cli.report.boxes import Box, Frame, condense
from wavegen.cli.report.drawing import Drawing
from wavegen.cli.report.lanes import layouts_used, picture
from wavegen.cli.report.registers import count_registers
from wavegen.targets import TARGETS

needs_ptxas = pytest.mark.skipif(not shutil.which("ptxas"), reason="no ptxas")


def variant(target):
    x = meta(2, 4, 1024, 64, dtype=torch.bfloat16)
    return attention.compile(x, x, x, x, 0.125, causal=True, target=target)._variant


@pytest.mark.parametrize("target", TARGETS)
def test_a_drawing_is_small_and_nothing_in_it_overlaps(target):
    whole = condense(variant(target).stages().expanded)
    drawing = Drawing(whole)
    assert len(drawing.spots) < 100 and drawing.width < 1200
    assert len(drawing.lines) == sum(len(box.sources) + len(box.fed_back) for box in whole.boxes())
    assert all(spot.width / 2 < spot.x < drawing.width - spot.width / 2 for spot in drawing.spots)
    for a, b in itertools.combinations(drawing.spots, 2):
        assert a.y != b.y or abs(a.x - b.x) > (a.width + b.width) / 2
    for band in drawing.bands:
        assert {spot.box for spot in drawing.spots if band.top < spot.y < band.bottom} == set(band.frame.boxes())


def test_carried_values_that_feed_each_other_keep_their_lines():
    a, b, c = (Box("carried", "carried", "f32", None, []) for _ in range(3))
    a.fed_back, b.fed_back, c.fed_back = [b], [a], [a]
    lines = Drawing(Frame("", None, [a, b, c])).lines
    assert [(line.ends, line.backward) for line in lines] == [((0, 1), True), ((0, 1), False), ((0, 2), False)]


def test_fragments_share_a_box_and_chains_are_counted():
    """Eight waves take 16 rows each. The scores are 128 wide and 64 deep, and the output the other way round."""
    expanded = variant("sm_80").stages().expanded
    boxes = list(condense(expanded).boxes())
    products = [box for box in boxes if box.kind == "matrix"]
    assert [(box.count // box.links, box.links) for box in products] == [(128 // 8, 64 // 16), (64 // 8, 128 // 16)]
    assert sum(box.count for box in products) == Counter(node.op for node in expanded.walk())["mma"]
    assert sorted(source.title for source in products[0].sources) == ["load k1", "load q0"]
    assert [box.count for box in boxes if products[1] in box.fed_back] == [8]


def test_the_picture_has_the_hardwares_layout():
    """PTX gives lane l of mma.sync rows l // 4 and 8 below, and in each the columns 2 * (l % 4) and the next."""
    layout, uses = next(iter(layouts_used(variant("sm_80").stages().scheduled).items()))
    shown = picture(layout)
    assert "mma.sync result" in uses and (len(shown["rows"]), len(shown["columns"])) == (128, 128)
    for (row, down), (column, across) in itertools.product(enumerate(shown["rows"]), enumerate(shown["columns"])):
        wave, lane, place = (down[part] + across[part] for part in (1, 2, 3))
        register = column // 8 * 4 + row % 16 // 8 * 2 + column % 2
        assert (wave, lane, shown["registers"][place]) == (row // 16, row % 8 * 4 + column % 8 // 2, register)


def test_assembly_that_a_line_table_changes_stays_the_real_one(monkeypatch):
    def build(*args, **options):
        binary = real_build(*args, **options)
        return type(binary)(re.sub(r"\tmov\.", "\tmoved.", binary.asm, count=3), binary.vmfb)

    real_build, chosen = listings.build, variant("sm_80")
    exact = listings.listing(chosen, "asm")
    monkeypatch.setattr(listings, "build", build)
    changed = listings.listing(chosen, "asm")
    assert [text for text, _ in changed] == chosen.built()[1].asm.splitlines()
    assert all(a == b or b[1] is None for a, b in zip(exact, changed))
    assert [at for text, at in changed if "mma.sync" in text] == [at for text, at in exact if "mma.sync" in text]


@needs_ptxas
def test_ptxas_reports_spills():
    ptx = re.sub(r"\.(maxntid|reqntid) .*", ".maxnreg 64", variant("sm_80").built()[1].asm)
    figures = count_registers(ptx, TARGETS["sm_80"]).figures
    assert figures["registers a thread"] == 64 and figures["bytes spilled"] > 0


@needs_ptxas
def test_a_failure_of_ptxas_is_shown():
    registers = count_registers("not PTX", TARGETS["sm_80"])
    assert "ptxas failed" in registers.source and registers.complaints and not registers.figures


def test_amds_registers_come_from_the_assembly():
    page = output("report -t gfx942 -o -", GEMM)
    (count,) = re.findall(r"\.vgpr_count: +(\d+)", output("show -t gfx942 -s asm", GEMM))
    assert f"<b>{count}</b> vector registers" in page


def test_without_ptxas_the_page_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert output("report -t sm_80", GEMM) == "Wrote gemm.sm_80.html\n"
    page = (tmp_path / "gemm.sm_80.html").read_text()
    assert "ptxas is not on the PATH" in page and "registers a thread" not in page
    assert str(GEMM.parent) not in page


def test_the_page_lists_the_remarks_with_their_lines():
    page = output("report -t sm_80 --dtype f32 --grid M=16,N=16 -o -", GEMM)
    (remark,) = re.findall(r'<p data-at="\d+">Line (\d+), <b>no tensor cores</b>: (.*)</p>', page)
    assert "wg.mma(" in GEMM.read_text().splitlines()[int(remark[0]) - 1]
    assert remark[1] == "the product runs as FMAs: f32 operands need precision=&#34;tf32&#34;."


def test_a_failure_overwrites_nothing(tmp_path):
    for name in ("old.html", "kernel.py"):
        (tmp_path / name).write_text("mine")
    assert "waves=64" in complaint("report -t sm_80 --configure waves=64 -o", tmp_path / "old.html", GEMM)
    assert "will not overwrite" in complaint("report -t sm_80 -o", tmp_path / "kernel.py", GEMM)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine", "mine"]
    assert "cannot write" in complaint("report -t sm_80 --grid M=16,N=16 -o", tmp_path / "no" / "such.html", GEMM)
