#!/bin/bash
# Runs the demo from a wheel, built from an sdist, and from `pip install git+file://`. Each is installed into a clean
# environment outside the checkout. The second takes the last commit, and not the working tree.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/../..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# With the same flags and relative paths as the tests' own build, a compiler cache has most objects already.
export TMPDIR=$work CCACHE_BASEDIR=$work PIP_DISABLE_PIP_VERSION_CHECK=1
settings=(-Cbuild-dir=build/python -Ccmake.define.SEQKERN_WARNINGS_AS_ERRORS=ON -Ccmake.define.SEQKERN_CUDA=OFF)

run_demo_from() {
  rm -rf clean
  python -m venv --without-pip clean
  python -m pip --python clean/bin/python install --quiet "${settings[@]}" "$1"
  clean/bin/python -c 'import importlib.util; assert not importlib.util.find_spec("torch")'
  clean/bin/seqkern demo
}

# An isolated build has nanobind at a new path each time, and so compiles the module anew. One such build is enough.
python -m build --no-isolation --outdir dist "${settings[@]}" "$checkout"
run_demo_from dist/*.whl
run_demo_from "git+file://$checkout"
