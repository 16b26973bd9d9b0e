"""Imports flow one way, and the slow ones wait for their first use."""

import ast
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import wavegen

PACKAGE = Path(wavegen.__file__).parent

# Each imports only from those before it. A module belongs to the longest name that it starts with.
LAYERS = """
    forking ir layout.layout targets ops algebra job splitting simplify layout schedule expansion lowering remarks
    pipeline codegen simulator runtime runtime.torch_link runtime.launching runtime.block_mask runtime.calling
    runtime.saving language tuning formula planning functions masks __init__ kernels functional flash_attn
    nn transformers turbine lit cli __main__
""".split()


def layer_of(module):
    names = [name for name in LAYERS if f"{module}.".startswith(f"{name}.")]
    assert names, f"give wavegen.{module} its place in LAYERS"
    return LAYERS.index(max(names, key=len))


def imports_of(path):
    """The package's own modules, at the top of the file, inside a function or under `TYPE_CHECKING`."""
    folder = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = [*folder[: len(folder) + 1 - node.level]] if getattr(node, "level", 0) else []
            start += (getattr(node, "module", None) or "").split(".")
            for alias in node.names:
                package, *parts = filter(None, [*start, *alias.name.split(".")])
                if package == "wavegen":
                    while parts and not any(PACKAGE.joinpath(*parts).with_suffix(end).exists() for end in ("", ".py")):
                        parts.pop()
                    yield ".".join(parts) or "__init__"


@cache
def imports_by_module():
    names = {path: ".".join(path.relative_to(PACKAGE).with_suffix("").parts) for path in PACKAGE.rglob("*.py")}
    return {name.removesuffix(".__init__"): set(imports_of(path)) for path, name in names.items()}


def test_no_imports_form_a_circle():
    TopologicalSorter(imports_by_module()).prepare()  # its CycleError lists the modules


def test_imports_flow_one_way():
    edges = {(module, imported) for module, imports in imports_by_module().items() for imported in imports}
    assert sorted(edge for edge in edges if layer_of(edge[0]) < layer_of(edge[1])) == []


def test_the_library_kernels_use_the_public_language_alone():
    imported = {module for path in (PACKAGE / "kernels").glob("*.py") for module in imports_of(path)}
    assert {module.split(".")[0] for module in imported} == {"__init__", "kernels"}


def test_slow_modules_wait_for_their_first_use():
    program = """if True:
        import sys, torch
        before = set(sys.modules)
        import wavegen, wavegen.functional, wavegen.nn
        print(*sys.modules.keys() - before)
    """
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    slow = "iree", "jinja2", "torch._dynamo", "torch.distributed.tensor", "transformers", "wavegen.pipeline"
    assert "wavegen.functional" in loaded and not [name for name in loaded if name.startswith(slow)]
