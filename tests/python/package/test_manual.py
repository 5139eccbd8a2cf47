"""The README and docs/: `python` blocks run, `pyi` blocks are the real signatures, and links lead somewhere."""

import inspect
import re
from unittest import mock

import pytest

import seqkern as sk
import seqkern.distributed as skd
from support.checkout import CHECKOUT
from support.ranks import Ranks

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
# Parameters that exist only to raise NotImplementedError.
ONLY_REFUSED = {
    "skd.attention": (
        "mask",
        "q_starts",
        "kv_starts",
        "pages",
        "k_scale",
        "v_scale",
        "batch_invariant",
        "dropout",
        "out",
    ),
    "skd.longformer_attention": ("dropout", "out"),
}


def blocks(page, language):
    """Each comes after as many empty lines as the page has before it, so that a traceback shows the right one."""
    text = page.read_text()
    return ["\n" * text.count("\n", 0, at.start(2)) + at[2] for at in FENCED.finditer(text) if at[1] == language]


def prose(page):
    return FENCED.sub("", page.read_text())


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)], ids=lambda x: x.name)


def run_on_a_rank(_, code, name):
    with mock.patch("torch.distributed.init_process_group"):  # This process is in the group already.
        exec(compile(code, name, "exec"), {})


@pages_with("python")
def test_the_code_runs(page, tmp_path):
    """The blocks of a page share a namespace. One that names a back end in quotes needs that back end."""
    namespace, missed = {}, set()
    for code in blocks(page, "python"):
        if missing := set(re.findall(r'"(cuda|opencl)"', code)) - set(sk.backends()):
            missed |= missing
        elif "init_process_group" in code:
            with Ranks(tmp_path, 2) as ranks:
                ranks.run(2, run_on_a_rank, code, str(page))
        else:
            exec(compile(code, page, "exec"), namespace)
    if missed:
        pytest.skip(f"the blocks for {' and '.join(sorted(missed))} cannot run here")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_cpp_tests_take_the_compiled_code(page):
    tests = "".join(
        (CHECKOUT / "tests" / name).read_text()
        for name in ("cpp/manual_test.cc", "packages/library.sh", "packages/consumer/CMakeLists.txt")
    )
    for language in {language for language, _ in FENCED.findall(page.read_text())} - {"", "sh", "python", "pyi"}:
        assert f"/{page.stem}.{language}" in tests


def parameters(function, left_out=()):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in found if each.name not in left_out]


@pages_with("pyi")
def test_the_signatures_are_the_real_ones(page):
    for block in blocks(page, "pyi"):
        for entry in re.split(r"^(?=\w)", re.sub("#.*", "", block).strip(), flags=re.MULTILINE)[1:]:
            module, name, listed = re.fullmatch(r"(\w+)\.(\w+)\((.*)\)\s*", entry, re.DOTALL).groups()
            documented = eval(f"(lambda {listed}: None)")
            real = getattr({"sk": sk, "skd": skd}[module], name)
            assert parameters(documented) == parameters(real, ONLY_REFUSED.get(f"{module}.{name}", ())), name


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub("`[^`]*`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
