find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

if(SEQKERN_PORTABLE_WHEEL)
  # With nanobind's own code in a package of its own, the module needs only Python's stable ABI.
  set(nanobind_mode BACKEND_MODULE nanobind_backend)
  # The kernels are the shared library's. The static one then adds only the few internals that the module calls.
  set(libraries seqkern_shared seqkern)
else()
  set(nanobind_mode NB_STATIC)
  set(libraries seqkern)
endif()

# NOMINSIZE: the time that a small call takes is mostly spent here.
nanobind_add_module(_native ${nanobind_mode} NOMINSIZE NB_SUPPRESS_WARNINGS
  native/array.cc
  native/attention.cc
  native/beam_search.cc
  native/call.cc
  native/ctc.cc
  native/gil.cc
  native/linear_cross_entropy.cc
  native/longformer.cc
  native/matmul.cc
  native/module.cc
  native/opencl_array.cc
  native/settings.cc
  native/softmax.cc
  native/staging.cc
  native/values.cc
  native/ways.cc)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(_native PRIVATE SEQKERN_VERSION="${PROJECT_VERSION}")
target_link_libraries(_native PRIVATE ${libraries})
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
# Where pip puts cuBLASLt for CUDA 13 and for CUDA 12.
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/../nvidia/cu13/lib;$ORIGIN/../nvidia/cublas/lib")
install(TARGETS _native LIBRARY DESTINATION . COMPONENT python)
