#!/bin/bash
# library.sh BUILD [PREFIX]: builds and runs the manual's programs on a moved installation: that of BUILD, or PREFIX.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/../..")
manual=$(realpath "$1/tests/cpp/manual")  # The code of docs/, as that build extracted it.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if (($# > 1)); then
  cp -r "$2" "$work/moved"
else
  cmake --install "$1" --prefix "$work/first" > /dev/null
  mv "$work/first" "$work/moved"
fi
cd "$work"

library=$(find moved -name libseqkern.so.0.1)
readelf --dynamic "$library" | grep -F 'soname: [libseqkern.so.0.1]'
if nm --dynamic --defined-only --demangle "$library" | grep -v ' seqkern[_:]'; then
  echo "These symbols should be hidden." >&2
  exit 1
fi
if nm --dynamic --defined-only --demangle "$library" | grep -E ' seqkern::(cpu|cuda|opencl|c_api)::'; then
  echo "These internals should be hidden." >&2
  exit 1
fi

# A template's instance is hidden unless it is exported by name. C has a function for each plan.
count() { nm --dynamic --defined-only --demangle "$library" | grep -c "$1"; }
test "$(count 'seqkern::Plan<.*>::run(')" = "$(count ' seqkern_.*_run$')"

run_with_cmake() {
  cmake -S "$checkout/tests/packages/consumer" -B "$1" -DLANGUAGE="$1" -DSOURCE="$2" \
    -DMANUAL="$manual" -DCMAKE_PREFIX_PATH="$work/moved" >&2
  cmake --build "$1" >&2
  "$1/my_program"
}

means=$'0.00\n0.50\n1.00\n1.50\n2.00'
test "$(run_with_cmake C "$checkout/examples/attention.c")" = "$means"
test "$(run_with_cmake CXX "$manual/cpp.cpp")" = "1 1"

cc -std=c11 -Wall -Wextra -Werror "$checkout/tests/packages/first_release.c" "$library" -lm -o first_release
LD_LIBRARY_PATH=$(dirname "$library") ./first_release

if ! command -v pkg-config; then
  echo "The rest is skipped: pkg-config is not installed."
  exit 77
fi
export PKG_CONFIG_PATH=$work/$(dirname "$library")/pkgconfig
read -ra flags <<< "$(pkg-config --cflags --libs seqkern)"
cc -std=c99 -pedantic -Wall -Wextra -Werror "$checkout/examples/attention.c" "${flags[@]}" -o example
test "$(LD_LIBRARY_PATH=$(dirname "$library") ./example)" = "$means"
