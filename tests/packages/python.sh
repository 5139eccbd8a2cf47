#!/bin/bash
# python.sh CUDA: runs the demo from `make wheel` in an unpacked sdist, and from `pip install git+file://`. Each is
# installed into a clean environment outside the checkout. The second takes the last commit, and not the working tree.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/../..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# With the same flags and relative paths as the tests' own build, a compiler cache has most objects already.
export TMPDIR=$work CCACHE_BASEDIR=$work CMAKE_ARGS=-DSEQKERN_WARNINGS_AS_ERRORS=ON PIP_DISABLE_PIP_VERSION_CHECK=1

run_demo_from() {
  rm -rf clean
  python -m venv --without-pip clean
  python -m pip --python clean/bin/python install --quiet "$@"
  clean/bin/python -c 'import importlib.util; assert not importlib.util.find_spec("torch")'
  clean/bin/seqkern demo
}

python -m build --no-isolation --sdist --outdir . "$checkout"
mkdir source
tar --extract --file seqkern-*.tar.gz --directory source --strip-components 1
make --directory source wheel VENV="$checkout/.venv" CUDA="$1" OPENCL=AUTO
run_demo_from --only-binary :all: source/dist/seqkern-*-cp311-abi3-manylinux*.whl
rm -r source

package=$(realpath clean/lib/python3*/site-packages/seqkern)
test -f "$package"-*.dist-info/licenses/licenses/nanobind.txt
test "$(realpath "$(ldd "$package/_native.abi3.so" | awk '/libgomp/ { print $3 }')")" = "$package/lib/libgomp.so.1"
# The kernels are in the library alone.
test "$(grep --recursive --files-with-matches --include '*.so*' cpu_generic "$package")" = "$package/lib/libseqkern.so.0.1"
"$checkout/tests/packages/library.sh" "$checkout/build/test" "$package" || test $? = 77

# Where the wheel differs from a source build: in its libraries, and in how errors and threads pass through them.
PYTHONPATH=$(dirname "$package") python -m pytest -q -p no:cacheprovider \
  "$checkout"/tests/python/package/test_{arrays,installation,processes}.py -k 'not exhausted and not grow and not compiled'

run_demo_from -Cbuild-dir=build/python -Ccmake.define.SEQKERN_CUDA=OFF "git+file://$checkout"
