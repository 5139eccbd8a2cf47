# Only the headers are needed: the loader is opened at run time, so the library loads where there is none.
if(SEQKERN_OPENCL STREQUAL "AUTO")
  find_path(SEQKERN_OPENCL_HEADERS CL/cl.h)
elseif(SEQKERN_OPENCL)
  find_path(SEQKERN_OPENCL_HEADERS CL/cl.h REQUIRED)
endif()
if(NOT SEQKERN_OPENCL OR NOT SEQKERN_OPENCL_HEADERS)
  target_sources(seqkern PRIVATE absent.cc)
  return()
endif()

file(GLOB_RECURSE programs CONFIGURE_DEPENDS *.cl)
add_custom_command(OUTPUT embedded.cc
  COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS embed.cmake ${programs})

add_library(seqkern_opencl OBJECT
  ${CMAKE_CURRENT_BINARY_DIR}/embedded.cc
  addresses.cc
  api.cc
  arguments.cc
  attention/engine.cc
  attention/mask_map.cc
  attention/merge.cc
  attention/modifier_gradients.cc
  attention/parameters.cc
  attention/select.cc
  attention/sweep.cc
  attention/tiling.cc
  backend.cc
  buffer.cc
  ctc/select.cc
  devices.cc
  fill.cc
  longformer/select.cc
  longformer/token_index.cc
  loss/select.cc
  matmul/select.cc
  program.cc
  program_cache.cc
  queue.cc
  softmax/select.cc
)
target_include_directories(seqkern_opencl PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(seqkern_opencl SYSTEM PRIVATE ${SEQKERN_OPENCL_HEADERS})
target_sources(seqkern PRIVATE $<TARGET_OBJECTS:seqkern_opencl>)
target_link_libraries(seqkern PRIVATE ${CMAKE_DL_LIBS})
