"""The package as a new process sees it, and its settings."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import seqkern as sk
from support.checkout import CHECKOUT


def run(code, folder):
    environment = os.environ | {"OMP_NUM_THREADS": "2"}  # This lifts the CPU quota that the machine may have.
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_first_example_of_the_readme_runs_from_another_folder(tmp_path):
    example = re.search(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)[1]
    shape, location, has_torch = run(
        f"{example}\nimport sys\nprint(sk.__file__)\nprint('torch' in sys.modules)", tmp_path
    )
    assert f"# {shape}\n" in example
    assert not Path(location).resolve().is_relative_to(CHECKOUT / "python")
    assert has_torch == "False"


@pytest.mark.parametrize("imports", ["import seqkern as sk, torch", "import torch, seqkern as sk"])
def test_the_first_call_may_be_a_compiled_one(tmp_path, imports):
    code = f"""{imports}
q = torch.ones(1, 1, 2, 4, requires_grad=True)
torch.compile(lambda x: sk.attention(x, x, x).sum(), fullgraph=True, backend="aot_eager")(q).backward()
print(round(q.grad.sum().item(), 3))
torch.set_num_threads(3)
print(sk.get_num_threads())
"""
    assert run(code, tmp_path) == ["8.0", "3"]


def test_importing_the_torch_module_registers_every_operator(tmp_path):
    (names,) = run("import seqkern.torch, torch\nprint(*torch._C._dispatch_get_all_op_names())", tmp_path)
    for name in ("attention", "longformer_attention", "merge_attention", "softmax", "matmul", "ctc_loss"):
        assert f"seqkern::{name}" in names.split()


THREADS_THAT_CALL = """
import os, numpy, seqkern as sk
from concurrent.futures import ThreadPoolExecutor

def threads_of_a_call():
    before = set(os.listdir("/proc/self/task"))
    sk.softmax(numpy.ones((2048, 1024), "f4"))
    return 1 + len(set(os.listdir("/proc/self/task")) - before), sk.get_num_threads()

def on_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()

older = ThreadPoolExecutor(1)
print(*older.submit(threads_of_a_call).result())
import torch
torch.set_num_threads(1)
print(older.submit(sk.get_num_threads).result())
print(*on_a_new_thread(threads_of_a_call))
on_a_new_thread(torch.set_num_threads, 3)
print(*on_a_new_thread(threads_of_a_call))
print(sk.get_num_threads() == torch.get_num_threads())
"""


def test_the_thread_count_of_pytorch_holds_on_other_threads(tmp_path):
    assert run(THREADS_THAT_CALL, tmp_path) == ["2 2", "1", "1 1", "3 3", "True"]


@pytest.mark.parametrize("imports", ["seqkern, torch", "torch, seqkern"])
def test_there_is_one_openmp_runtime(tmp_path, imports):
    code = f"import {imports}\nprint(open('/proc/self/maps').read())"
    assert len({line.split()[-1] for line in run(code, tmp_path) if "libgomp" in line}) == 1


def test_our_own_thread_count_overrides_openmp():
    default = sk.get_num_threads()
    sk.set_num_threads(torch.get_num_threads() + 1)
    try:
        assert sk.get_num_threads() == torch.get_num_threads() + 1
        with pytest.raises(ValueError, match="set_num_threads: n is 0"):
            sk.set_num_threads(0)
    finally:
        sk.set_num_threads(None)
    assert sk.get_num_threads() == default <= torch.get_num_threads()


def test_only_a_usable_instruction_set_can_be_chosen():
    default = sk.get_cpu_isa()
    try:
        for name in sk.cpu_isas():
            sk.set_cpu_isa(name)
            assert sk.get_cpu_isa() == name
        with pytest.raises(RuntimeError, match="set_cpu_isa: this machine or build lacks"):
            sk.set_cpu_isa("avx2" if "neon" in sk.cpu_isas() else "neon")
        with pytest.raises(ValueError, match="sse"):
            sk.set_cpu_isa("sse")
    finally:
        sk.set_cpu_isa(None)
    assert sk.get_cpu_isa() == default


def test_cuda_is_listed_when_it_has_devices():
    assert ("cuda" in sk.backends()) == bool(sk.cuda_devices()) == bool(sk.cuda_paths())
