# What the portable wheel has beside the Python module. seqkern/ in it is an installation prefix, with lib/ and include/.

# pip installs no symbolic links. So the library is one file, named by its soname, and a linker script leads to it.
get_target_property(soversion seqkern_shared SOVERSION)
set_target_properties(seqkern_shared PROPERTIES VERSION ${soversion})
file(CONFIGURE OUTPUT linker_script CONTENT "INPUT(libseqkern.so.${soversion})\n")
install(FILES ${PROJECT_BINARY_DIR}/linker_script DESTINATION ${CMAKE_INSTALL_LIBDIR} RENAME libseqkern.so)

# It is the library that opens cuBLASLt, from one folder below the module.
get_target_property(run_path _native INSTALL_RPATH)
list(TRANSFORM run_path REPLACE "ORIGIN" "ORIGIN/..")
set_target_properties(seqkern_shared PROPERTIES INSTALL_RPATH "$ORIGIN;${run_path}")
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")

# A system without a compiler may lack OpenMP's runtime. auditwheel would rename its copy, and the process would have
# two teams of threads. Under its own soname, whichever copy is loaded first serves both us and PyTorch.
if(NOT OpenMP_gomp_LIBRARY)
  message(FATAL_ERROR "The portable wheel must be built with GCC, whose OpenMP runtime PyTorch uses.")
endif()
file(REAL_PATH ${OpenMP_gomp_LIBRARY} gomp)
install(FILES ${gomp} DESTINATION ${CMAKE_INSTALL_LIBDIR} RENAME libgomp.so.1)
