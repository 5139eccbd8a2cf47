"""The package's modules import each other in one direction."""

import ast
from graphlib import CycleError, TopologicalSorter

import pytest

from support.checkout import CHECKOUT


def modules_in(package):
    paths = {path.relative_to(package.parent).with_suffix("").parts: path for path in package.rglob("*.py*")}
    return {".".join(parts).removesuffix(".__init__"): path for parts, path in paths.items() if path.suffix != ".pyc"}


def imported_by(path, modules):
    """Also those imported inside a function, for type checking only, or by a string."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (argument.value for argument in node.args if isinstance(argument, ast.Constant))


def check_for_circles(package):
    modules = modules_in(package)
    graph = {name: set(imported_by(path, modules)) & modules.keys() for name, path in modules.items()}
    TopologicalSorter(graph).prepare()
    return graph


def test_there_is_no_circle():
    graph = check_for_circles(CHECKOUT / "python" / "seqkern")
    assert "seqkern._torch.library" in graph["seqkern._library_choice"]


@pytest.mark.parametrize("closing", ["import top.a", "def f():\n    from top import a", "import_module('top.a')"])
def test_a_circle_would_be_found(tmp_path, closing):
    (package := tmp_path / "top").mkdir()
    (package / "a.py").write_text("from top.b import name")
    (package / "b.py").write_text(closing)
    with pytest.raises(CycleError):
        check_for_circles(package)
