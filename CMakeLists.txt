cmake_minimum_required(VERSION 3.25)
project(seqkern VERSION 0.1.0 LANGUAGES CXX)

option(SEQKERN_BUILD_TESTS "Build the C++ tests" OFF)
option(SEQKERN_BUILD_FUZZER "Build a libFuzzer program beside the tests; needs Clang" OFF)
option(SEQKERN_BUILD_PYTHON "Build the Python module" OFF)
option(SEQKERN_PORTABLE_WHEEL "Lay the module and the library out as `make wheel` does" OFF)
option(SEQKERN_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(SEQKERN_SANITIZED_ISAS "avx2;neon" CACHE STRING "The CPU kernels that get them too; each set takes minutes")
option(SEQKERN_WARNINGS_AS_ERRORS "Fail on compiler warnings" OFF)
set(SEQKERN_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO for where nvcc and a GPU are found")
set(SEQKERN_OPENCL AUTO CACHE STRING "Build the OpenCL back end: ON, OFF, or AUTO for where its headers are found")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(SEQKERN_WARNINGS_AS_ERRORS)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>")
endif()

add_library(seqkern STATIC
  src/backend/ctc_labels.cc
  src/backend/workspace.cc
  src/context.cc
  src/core/overlap.cc
  src/core/reshape.cc
  src/core/tensor.cc
  src/gpu/matmul/loops.cc
  src/gpu/matmul/plans.cc
  src/gpu/softmax/tiling.cc
  src/ops/arguments.cc
  src/ops/attention.cc
  src/ops/attention_checks.cc
  src/ops/beam_search.cc
  src/ops/checks.cc
  src/ops/ctc.cc
  src/ops/ctc_inputs.cc
  src/ops/linear_cross_entropy.cc
  src/ops/longformer.cc
  src/ops/loss_chunks.cc
  src/ops/matmul.cc
  src/ops/matmul_cuts.cc
  src/ops/matmul_pieces.cc
  src/ops/matmul_planner.cc
  src/ops/merge_attention.cc
  src/ops/scaled_gradient.cc
  src/ops/shared_keys.cc
  src/ops/softmax.cc
  src/ops/softmax_layout.cc)
target_compile_features(seqkern PUBLIC cxx_std_20)
target_include_directories(seqkern PUBLIC include PRIVATE src)

add_subdirectory(src/beam)
add_subdirectory(src/c_api)
add_subdirectory(src/cpu)
add_subdirectory(src/cuda)
add_subdirectory(src/opencl)

if(SEQKERN_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  set(instrumented -g1 -O1 ${sanitizers})
  target_compile_options(seqkern PUBLIC ${instrumented})
  target_link_options(seqkern PUBLIC ${sanitizers})
  foreach(isa IN LISTS SEQKERN_SANITIZED_ISAS)
    if(TARGET seqkern_flags_${isa})
      target_compile_options(seqkern_flags_${isa} INTERFACE ${instrumented})
    endif()
  endforeach()
endif()

if(BUILD_SHARED_LIBS OR (PROJECT_IS_TOP_LEVEL AND NOT SEQKERN_SANITIZE))
  include(cmake/package.cmake)
endif()
if(BUILD_SHARED_LIBS)
  add_library(seqkern::seqkern ALIAS seqkern_shared)
else()
  add_library(seqkern::seqkern ALIAS seqkern)
endif()

if(SEQKERN_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(SEQKERN_PORTABLE_WHEEL)
  include(cmake/wheel.cmake)
endif()
if(SEQKERN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
