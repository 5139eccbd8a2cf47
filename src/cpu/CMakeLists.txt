find_package(OpenMP REQUIRED COMPONENTS CXX)
target_sources(seqkern PRIVATE backend.cc ctc/exact.cc isa.cc matmul/byte_products.cc matmul/parts.cc scratch.cc)
target_sources(seqkern PRIVATE quota.cc threads.cc)
target_link_libraries(seqkern PRIVATE OpenMP::OpenMP_CXX)

# Compiles the kernels for one instruction set. seqkern_flags_<isa> lets the tests compile in the same way.
function(seqkern_add_isa isa)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;FLAGS;DEFINES")
  add_library(seqkern_flags_${isa} INTERFACE)
  target_include_directories(seqkern_flags_${isa} INTERFACE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(seqkern_flags_${isa} INTERFACE
    SEQKERN_ISA=${isa} SEQKERN_ISA_NAME="cpu_${isa}" ${arg_DEFINES})
  # Optimised in every build type, as the kernels rely on inlining. They say themselves where to fuse a multiply
  # and an add, so that the backward recomputes the forward's scores exactly.
  target_compile_options(seqkern_flags_${isa} INTERFACE ${arg_FLAGS} -O2 -ffp-contract=off -fno-math-errno)

  add_library(seqkern_${isa} OBJECT ${arg_SOURCES})
  target_link_libraries(seqkern_${isa} PRIVATE seqkern_flags_${isa})
  target_sources(seqkern PRIVATE $<TARGET_OBJECTS:seqkern_${isa}>)
  set_property(TARGET seqkern APPEND PROPERTY SEQKERN_ISAS ${isa})
endfunction()

set(vector_kernels
  attention/float_kernels.cc
  ctc/frame_scan.cc
  ctc/kernels.cc
  loss/kernels.cc
  softmax/kernels.cc
  matmul/vector_kernels.cc
  matmul/zero_points.cc
)
# For the sets that only add products to AVX-512.
set(product_kernels
  attention/bf16_kernels.cc
  matmul/product_kernels.cc
)

seqkern_add_isa(generic SOURCES ${vector_kernels})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns about the undefined vectors in its own AVX-512 intrinsics.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -Wno-uninitialized
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  seqkern_add_isa(avx2 SOURCES ${vector_kernels} FLAGS ${avx2} DEFINES SEQKERN_SIMD_AVX2)
  seqkern_add_isa(avx512 SOURCES ${vector_kernels} FLAGS ${avx512} DEFINES SEQKERN_SIMD_AVX512)
  seqkern_add_isa(avx512_bf16 SOURCES ${product_kernels} FLAGS ${avx512} -mavx512bf16
    DEFINES SEQKERN_SIMD_AVX512 SEQKERN_SIMD_BF16)
  seqkern_add_isa(amx SOURCES ${product_kernels} FLAGS ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16
    DEFINES SEQKERN_SIMD_AVX512 SEQKERN_SIMD_BF16 SEQKERN_SIMD_AMX)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  seqkern_add_isa(neon SOURCES ${vector_kernels} DEFINES SEQKERN_SIMD_NEON)
endif()
