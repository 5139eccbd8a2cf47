# GoogleTest comes from these sources, or else from an installed copy, or else from its repository.
set(SEQKERN_GTEST_SOURCE "" CACHE PATH "GoogleTest's sources, for targets that have no installed copy")
set(FETCHCONTENT_SOURCE_DIR_GOOGLETEST ${SEQKERN_GTEST_SOURCE})
option(INSTALL_GTEST "Install GoogleTest with seqkern" OFF)
include(FetchContent)
FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.14.0 GIT_SHALLOW ON
  SYSTEM FIND_PACKAGE_ARGS CONFIG NAMES GTest)
FetchContent_MakeAvailable(googletest)
if(TARGET gtest)
  target_compile_options(gtest PRIVATE -w -O0)
  target_compile_options(gmock PRIVATE -w -O0)
  set_target_properties(gmock_main PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

# Copies the blocks in one language of docs/<page>.md to manual/<page>.<language>.
function(seqkern_extract_code page language)
  set(source ${PROJECT_SOURCE_DIR}/docs/${page}.md)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  execute_process(COMMAND awk "/^```$/ { inside = 0 } inside; /^```${language}$/ { inside = 1 }" ${source}
    OUTPUT_VARIABLE code COMMAND_ERROR_IS_FATAL ANY)
  file(GENERATE OUTPUT manual/${page}.${language} CONTENT "${code}")
endfunction()

seqkern_extract_code(beam-search cpp)
seqkern_extract_code(cpp cmake)
seqkern_extract_code(cpp cpp)
seqkern_extract_code(cuda cpp)
seqkern_extract_code(opencl cpp)
seqkern_extract_code(softmax cpp)

# The C structs are meant to be filled in part.
set(c_api_calls c_api/call.cc c_api/damage.cc c_api/damaged_model.cc c_api/operators.cc)
set(c_api_tests c_api/beam_search_test.cc c_api/hardening_test.cc c_api/interface_test.cc)
set_source_files_properties(${c_api_calls} ${c_api_tests} PROPERTIES COMPILE_OPTIONS -Wno-missing-field-initializers)

add_executable(seqkern_tests
  ${c_api_calls}
  ${c_api_tests}
  core/half_test.cc
  core/overlap_test.cc
  core/philox_test.cc
  core/reshape_test.cc
  core/tensor_test.cc
  cpu/attention_test.cc
  cpu/ctc_test.cc
  cpu/longformer_test.cc
  cpu/matmul_test.cc
  cpu/quota_test.cc
  cpu/simd_test.cc
  cpu/softmax_test.cc
  cuda/hopper_backward_schedule_test.cc
  cuda/hopper_longformer_schedule_test.cc
  cuda/schedule_test.cc
  ${PROJECT_SOURCE_DIR}/src/cuda/attention/hopper/backward/jobs.cc
  ${PROJECT_SOURCE_DIR}/src/cuda/attention/scheduler.cc
  manual_test.cc
  ops/linear_cross_entropy_test.cc
  ops/matmul_pieces_test.cc
  ops/matmul_planner_test.cc
  ops/plan_test.cc
  support/attention_case.cc
  support/attention_reference.cc)
target_include_directories(seqkern_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
set_source_files_properties(manual_test.cc PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(seqkern_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
target_link_libraries(seqkern_tests PRIVATE seqkern GTest::gmock GTest::gtest_main)

if(TARGET seqkern_cuda)
  target_sources(seqkern_tests PRIVATE cuda/attention_test.cc cuda/device_case.cc cuda/select_test.cc)
  target_sources(seqkern_tests PRIVATE cuda/longformer_test.cc cuda/matmul_select_test.cc)
  target_link_libraries(seqkern_tests PRIVATE CUDA::cudart_static)
endif()

if(TARGET seqkern_opencl)
  target_sources(seqkern_tests PRIVATE opencl/runtime_test.cc)
  target_include_directories(seqkern_tests SYSTEM PRIVATE ${SEQKERN_OPENCL_HEADERS})
endif()

get_target_property(isas seqkern SEQKERN_ISAS)
foreach(isa IN LISTS isas)
  add_test(NAME IsaSymbols.${isa} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
    "-DOBJECTS=$<TARGET_OBJECTS:seqkern_${isa}>" -P ${CMAKE_CURRENT_SOURCE_DIR}/cpu/check_isa_symbols.cmake)
  # These two only add products to AVX-512's vector layer.
  if(NOT isa MATCHES "avx512_bf16|amx")
    add_library(seqkern_probe_${isa} OBJECT cpu/simd_probe.cc)
    target_include_directories(seqkern_probe_${isa} PRIVATE .)
    target_link_libraries(seqkern_probe_${isa} PRIVATE seqkern_flags_${isa})
    target_sources(seqkern_tests PRIVATE $<TARGET_OBJECTS:seqkern_probe_${isa}>)
  endif()
endforeach()

if(TARGET seqkern_shared AND NOT CMAKE_CROSSCOMPILING)
  add_test(NAME InstalledLibrary COMMAND ${PROJECT_SOURCE_DIR}/tests/packages/library.sh ${PROJECT_BINARY_DIR})
  set_tests_properties(InstalledLibrary PROPERTIES SKIP_RETURN_CODE 77)
endif()

if(SEQKERN_BUILD_FUZZER)
  # It is steered by the checks and the planning. The kernels stay as they are, between guard pages.
  target_compile_options(seqkern PUBLIC -fsanitize=fuzzer-no-link)
  add_executable(seqkern_fuzzer ${c_api_calls} c_api/fuzzer.cc)
  target_include_directories(seqkern_fuzzer PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(seqkern_fuzzer PRIVATE seqkern -fsanitize=fuzzer)
endif()

include(GoogleTest)
gtest_discover_tests(seqkern_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
