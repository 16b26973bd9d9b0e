"""The report, in Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest
from command import ATTENTION, GEMM, line_of, output

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    path = shutil.which("chromium") or shutil.which("chromium-browser") or missing("no chromium on the PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("no playwright")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


@pytest.fixture
def report(browser, tmp_path):
    """Opens a kernel's page, which must raise no error and ask for nothing else."""

    @contextmanager
    def opened(options, kernel):
        file, page, requests, errors = tmp_path / "report.html", browser.new_page(), [], []
        output(f"report {options} -o", file, kernel)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(file.as_uri())
        yield page
        page.close()
        assert (requests, errors) == ([file.as_uri()], [])

    return opened


def view(page, name):
    page.click(f'nav a[href="#{name}"]')
    page.wait_for_selector(f'[data-view="{name}"]')


def texts(page, selector):
    return page.eval_on_selector_all(selector, "elements => elements.map(each => each.textContent)")


@pytest.mark.sweep
def test_a_line_is_followed_through_hoppers_attention(report):
    options, scores = "-t sm_90a --set causal=True", line_of("wg.read(k)", ATTENTION)
    with report(options, ATTENTION) as page:
        page.click(f'aside [data-line="{scores}"]')
        titles = texts(page, ".box.chosen text:not(.detail)")
        assert titles == ["read k", "mma over D", "mul", "fill k", *["wgmma ×4", "fma"] * 2]

        # Two copies of a step, each 64 deep. The other product is 64 wide.
        for stage, op, count in [
            ("graph", "= mma", 1),
            ("expanded", "= mma ", 8),
            ("mlir", "m64n128k16", 8),
            ("asm", "m64n128k16", 8),
            ("asm", "m64n64k16", 0),
        ]:
            assert sum(op in row for row in texts(page, f'[data-view="{stage}"] .chosen')) == count, stage
            assert (
                texts(page, f'[data-view="{stage}"] .code > div')
                == output(f"show {options} -s {stage}", ATTENTION).splitlines()
            )

        view(page, "asm")
        scrolled = "document.querySelector('[data-view=asm]').scrollTop"
        first = page.evaluate(scrolled)
        page.click("text=Next")
        assert 0 < first < page.evaluate(scrolled)
        chosen = len(texts(page, '[data-view="asm"] .chosen'))
        assert page.get_attribute("aside .chosen", "data-count") == str(chosen)
        page.check("#finder input")
        visible = "rows => rows.filter(row => row.offsetHeight).length"
        assert page.eval_on_selector_all('[data-view="asm"] .code > div', visible) == chosen

        page.uncheck("#finder input")
        page.eval_on_selector_all(
            '[data-view="asm"] [data-at]', "rows => rows.find(row => row.textContent.includes('stmatrix')).click()"
        )
        assert [text.strip() for text in texts(page, "aside .chosen")] == ["wg.write(acc / total, out)"]

        # Row 27 is wave 1's row 11: the second row of the lanes 12 to 15.
        view(page, "lanes")
        page.select_option("select", index=0)
        size = page.locator("canvas").bounding_box()
        page.click("canvas", position={"x": size["width"] * 40 / 128, "y": size["height"] * 27 / 128})
        page.locator(".cells tr").nth(1 + 11).locator("td").nth(5).hover()
        assert page.text_content(".overview output") == "M = 27, N = 37: wave 1, lane 14, register 19, in fragment 0"
        assert texts(page, "aside .chosen") and len(texts(page, ".cells .near")) == 2 * 8

        assert sorted(texts(page, ".places td:first-child"))[:3] == ["k1", "out_out", "q0"]
        if shutil.which("ptxas"):
            assert texts(page, ".figures b") == ["168", "24", "240", "0"]


def test_the_cpus_gemm(report):
    with report("-t cpu", GEMM) as page:
        page.focus(f'aside [data-line="{line_of("wg.mma", GEMM)}"]')
        page.keyboard.press("Enter")
        products = [row for row in texts(page, '[data-view="asm"] .code > div') if "fmadd" in row or "fmla" in row]
        assert set(products) <= set(texts(page, '[data-view="asm"] .chosen'))
        assert any(title.startswith("fma ×") for title in texts(page, ".box.matrix.chosen text"))
        fits = "boxes => boxes.every(box => box.getBBox().width <= box.querySelector('rect').getBBox().width + 4.1)"
        assert page.eval_on_selector_all(".box", fits)
        assert "Scratch memory" in texts(page, "section h2") and texts(page, ".cells td")


def test_names_paths_and_source_stay_plain_text(report, tmp_path):
    markup = "</script></title><img src=x> {{ 7 * 7 }} &amp; <!-- é"
    helper = f"def shifted(x):  # {markup}\n    return x + 1\n"
    source = f"""\
def body(größe: wg.Memory[Ω], *, note={markup!r}):
    wg.write(shifted(wg.read(größe)), größe)  # {markup}"""
    file = tmp_path / '<b onclick="x">&lt;\' é.py'
    (tmp_path / "marked_up_helper.py").write_text(helper, encoding="utf-8")
    file.write_text(
        f"import wavegen as wg\nfrom marked_up_helper import shifted\n(Ω,) = wg.dims('Ω')\n{source}\n"
        f"body.__name__ = {markup!r}\nbody = wg.kernel(body, grid={{Ω: 32}})\n",
        encoding="utf-8",
    )
    with report("-t sm_80 --dtype f32", file) as page:
        assert page.text_content("#name") == markup and page.title() == f"{markup} for sm_80"
        assert texts(page, "aside h2") == [file.name, "marked_up_helper.py", "Arguments"]
        assert texts(page, ".source code") == [*source.splitlines(), *helper.splitlines()]
        assert texts(page, "dd")[-1] == repr(markup) and "read größe" in texts(page, ".box text")
        assert texts(page, '[data-view="graph"] .code > div')[0] == f"kernel {markup}() {{"
        assert texts(page, ".cells th")[0] == "Ω"
        assert not texts(page, "img, [onclick]") and len(texts(page, "script")) == 2

        page.click("text=return x + 1")  # line 2 of the other file
        assert any("add" in row for row in texts(page, '[data-view="asm"] .chosen'))
        assert not any("global" in row for row in texts(page, '[data-view="asm"] .chosen'))
