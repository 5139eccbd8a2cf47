set(usual_code "sm_80,sm_90,compute_80")
set(SEQKERN_CUDA_CODE "${usual_code}" CACHE STRING "What nvcc makes of all but the Hopper kernels")

target_sources(seqkern PRIVATE buffer.cc path.cc)

set(oldest_toolkit 12.5)  # The first with cudaGetDriverEntryPointByVersion.
set(with_cuda ${SEQKERN_CUDA})
if(SEQKERN_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  execute_process(COMMAND nvidia-smi -L OUTPUT_VARIABLE gpus ERROR_QUIET)
  set(with_cuda OFF)
  if(gpus MATCHES "GPU [0-9]")
    check_language(CUDA)
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
    if(banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_GREATER_EQUAL oldest_toolkit)
      set(with_cuda ON)
    else()
      message(WARNING "There is a GPU, but no working nvcc ${oldest_toolkit} or newer: the CUDA back end is left out.")
    endif()
  endif()
endif()
if(NOT with_cuda)
  target_sources(seqkern PRIVATE absent.cc)
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)
set_property(TARGET seqkern PROPERTY CUDA_ARCHITECTURES OFF)  # It was made before that default.
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake knows this flag from 3.25.2 on.
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
find_package(CUDAToolkit ${oldest_toolkit} REQUIRED GLOBAL)

# A driver that is older than nvcc cannot compile its PTX, so a GPU after Hopper gets machine code of its own.
if(SEQKERN_CUDA STREQUAL "AUTO" AND SEQKERN_CUDA_CODE STREQUAL usual_code)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE found ERROR_QUIET)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${found}")
  list(REMOVE_DUPLICATES capabilities)
  foreach(capability IN LISTS capabilities)
    string(REPLACE "." "" digits ${capability})
    if(digits GREATER 90 AND known MATCHES "sm_${digits}\n")
      string(APPEND SEQKERN_CUDA_CODE ",sm_${digits}")
    endif()
  endforeach()
endif()

# The runtime is static and finds the driver by itself, so the library loads where there is none.
target_link_libraries(seqkern PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})

# seqkern_cuda_objects(<name> <nvcc's -gencode> <sources>...)
function(seqkern_cuda_objects name gencode)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE CUDA::toolkit)
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=${gencode};-Xfatbin=-compress-all>")
  if(SEQKERN_WARNINGS_AS_ERRORS)
    target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
  endif()
  target_sources(seqkern PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

seqkern_cuda_objects(seqkern_cuda "arch=compute_80,code=[${SEQKERN_CUDA_CODE}]"
  attention/backward_stages.cc
  attention/dense_copy.cu
  attention/merge.cu
  attention/mma/backward.cc
  attention/mma/backward_bf16.cu
  attention/mma/backward_f16.cu
  attention/mma/backward_f32.cu
  attention/mma/backward_plain.cu
  attention/mma/forward.cc
  attention/mma/forward_bf16.cu
  attention/mma/forward_f16.cu
  attention/mma/forward_f32.cu
  attention/mma/forward_plain.cu
  attention/mma/operands.cc
  attention/mma/partial_sums.cu
  attention/mma/query_terms.cu
  attention/mma/split_plan.cc
  attention/scheduler.cc
  attention/select.cc
  attention/sink_gradient.cu
  attention/small_inputs.cc
  backend.cc
  ctc/align.cu
  ctc/decode.cu
  ctc/emissions.cu
  ctc/finish.cu
  ctc/frames.cu
  ctc/labels.cu
  ctc/occupancies.cu
  ctc/select.cc
  ctc/sweep.cu
  driver_context.cc
  fill.cu
  longformer/global_rows.cc
  longformer/kernels_bf16.cu
  longformer/kernels_f16.cu
  longformer/kernels_f32.cu
  longformer/kernels_plain.cu
  longformer/mma_passes.cc
  longformer/ordinary_rows.cc
  longformer/select.cc
  matmul/cublas.cc
  matmul/cublas_library.cc
  matmul/direct.cu
  matmul/finishing.cu
  matmul/pack.cu
  matmul/packing.cc
  matmul/product.cu
  matmul/scales.cu
  matmul/select.cc
  matmul/tiled.cu
  matmul/tiny.cu
  parcels.cu
  runtime.cc
  softmax/select.cc
  softmax/short_rows.cu
  softmax/slabs.cu)

# On Hopper these kernels use clusters or start early, which code made for compute_80 cannot.
string(REGEX MATCHALL "[a-z]+_[0-9a-z]+" codes "${SEQKERN_CUDA_CODE}")
list(REMOVE_ITEM codes sm_90 sm_90a)
set(gencodes "arch=compute_90,code=[sm_90,compute_90]")  # The PTX is for CUDA_FORCE_PTX_JIT.
foreach(code ${codes})
  list(APPEND gencodes "-gencode=arch=compute_80,code=${code}")
endforeach()
seqkern_cuda_objects(seqkern_cuda_both "${gencodes}"
  attention/warp_decode/decode.cu
  attention/key_gaps.cu
  attention/listing.cu
  attention/mask_tiles.cu
  attention/mma/decode.cu
  attention/mma/forward_bytes.cu
  attention/mma/refine.cu
  attention/mma/split_merge.cu
  attention/page_table.cu
  attention/round_gradient.cu
  longformer/gathered_rows.cu
  longformer/refine.cu
  longformer/token_index.cu
  loss/kernels.cu
  softmax/kernels_bf16.cu
  softmax/kernels_f16.cu
  softmax/kernels_f32.cu
  softmax/kernels_f64.cu
  softmax/long_rows.cu)

seqkern_cuda_objects(seqkern_hopper "arch=compute_90a,code=sm_90a"
  attention/hopper/backward.cc
  attention/hopper/backward/bf16_64.cu
  attention/hopper/backward/bf16_128.cu
  attention/hopper/backward/bf16_256.cu
  attention/hopper/backward/f16_64.cu
  attention/hopper/backward/f16_128.cu
  attention/hopper/backward/f16_256.cu
  attention/hopper/backward/jobs.cc
  attention/hopper/backward/row_statistics.cu
  attention/hopper/bias_table.cu
  attention/hopper/forward.cc
  attention/hopper/forward/bf16_64.cu
  attention/hopper/forward/bf16_128.cu
  attention/hopper/forward/bf16_256.cu
  attention/hopper/forward/bf16_512.cu
  attention/hopper/forward/f16_64.cu
  attention/hopper/forward/f16_128.cu
  attention/hopper/forward/f16_256.cu
  attention/hopper/forward/f16_512.cu
  attention/hopper/forward/paged_bf16.cu
  attention/hopper/forward/paged_f16.cu
  attention/hopper/narrow/decode.cu
  attention/hopper/narrow/latent.cu
  longformer/hopper/backward_bf16.cu
  longformer/hopper/backward_f16.cu
  longformer/hopper/forward_bf16.cu
  longformer/hopper/forward_f16.cu
  longformer/hopper/ordinary_rows.cc
  longformer/narrow/backward_rows.cu
  longformer/narrow/forward_rows.cu
  longformer/narrow/global_keys.cu
  loss/fused.cu
  loss/short_totals.cu
  matmul/hopper/kernel.cu
  matmul/hopper/plan.cc
  ptx/tensor_map.cc)
