"""torch's private names stay in one module, and `import wavegen` needs none of them."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import wavegen
from wavegen.runtime.torch_link import internals

INTERNALS = Path(internals.__file__)
TREES = {path: ast.parse(path.read_text()) for path in Path(wavegen.__file__).parent.rglob("*.py") if path != INTERNALS}
NOT_TORCHS = {"_at_fork_reinit", "_can_set_attn_implementation", "_getframe", "_fields", "_replace", "_asdict", "_make"}


def _is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def _defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


def _foreign_names(tree, own):
    """The private ones that follow `torch.`, or that wavegen does not define."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = ".".join(filter(None, [getattr(node, "module", None), alias.name])).split(".")
                if parts[0] == "torch" and not getattr(node, "level", 0):
                    yield from filter(_is_private, parts)
        elif isinstance(node, ast.Attribute) and _is_private(node.attr):
            if node.attr not in own or ast.unparse(node).startswith("torch."):
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and _is_private(name) and name not in own:
                yield name


def test_no_other_module_uses_a_private_name():
    own = NOT_TORCHS.union(*map(_defined_in, TREES.values()))
    assert [(path.name, name) for path, tree in TREES.items() for name in _foreign_names(tree, own)] == []
    sample = "from torch._C import a; from torch import _b; torch._c.d; x._version; getattr(x, '_cdata'); x._replace"
    assert sorted(_foreign_names(ast.parse(sample), own)) == ["_C", "_b", "_c", "_cdata", "_version"]


def test_a_renamed_name_fails_only_the_call_that_needs_it():
    program = """if True:
        import pkgutil, sys, torch
        for path in sys.argv[1:]:
            module, _, attributes = path.partition(":")
            owner, _, name = attributes.rpartition(".")
            owner = pkgutil.resolve_name(f"{module}:{owner}")
            if hasattr(owner, name):
                delattr(owner, name)
        del torch.autograd.forward_ad._current_level
        import wavegen, wavegen.functional, wavegen.nn
        try:
            wavegen.functional.softmax(torch.ones(4))
        except wavegen.Error as error:
            print(error)
    """
    paths = re.findall(r'_find\("(.+?)"\)', INTERNALS.read_text())
    done = subprocess.run([sys.executable, "-c", program, *paths], capture_output=True, text=True)
    assert len(paths) > 5 and "this needs torch._C._len_torch_dispatch_stack" in done.stdout, done.stderr
