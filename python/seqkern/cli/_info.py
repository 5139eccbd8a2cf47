"""`seqkern info`: what this build can use on this machine."""

import argparse
import platform
import re
from pathlib import Path

import seqkern as sk
from seqkern import _native


def describe_machine() -> dict[str, str]:
    """Return the facts that `info` prints, which also head a benchmark's report."""
    model = re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    facts = {
        "seqkern": sk.__version__,
        "back ends": ", ".join(sk.backends()),
        "cpu": model[1] if model else platform.machine(),
        "threads": str(sk.get_num_threads()),
        "instruction set": f"{sk.get_cpu_isa()} (of {', '.join(sk.cpu_isas())})",
    }
    for device in sk.cuda_devices():
        major, minor = device.capability
        facts[f"cuda:{device.ordinal}"] = f"{device.name}, capability {major}.{minor}, {device.memory / 2**30:.0f} GiB"
    if sk.cuda_devices():
        facts["cuda paths"] = ", ".join(sk.cuda_paths())
    for other in sk.opencl_devices():
        facts[f"opencl:{other.ordinal}"] = f"{other.name}, {other.platform}, {other.memory / 2**30:.0f} GiB"
    return facts


def print_missing_backends() -> None:
    """Say why each back end is missing. For one that the build left out, that includes how to add it."""
    causes = [_native.why_missing(name) for name in ("cuda", "opencl") if name not in sk.backends()]
    if causes:
        print("\nMissing back ends:", *causes, sep="\n  ")


def run(_: argparse.Namespace) -> int:
    """Print one fact a line."""
    for name, value in describe_machine().items():
        print(f"{name:<17}{value}")
    print_missing_backends()
    return 0
