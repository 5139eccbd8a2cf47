# The shared library and its package. It hides its dependencies, so a program that links it needs to find none.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
# CMake wants a source. All the code comes from the static library.
file(CONFIGURE OUTPUT empty.cc CONTENT "")
add_library(seqkern_shared SHARED ${PROJECT_BINARY_DIR}/empty.cc)
target_link_libraries(seqkern_shared PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,seqkern>)
# Its calls to its own public functions are direct, as they are in the static library.
target_link_options(seqkern_shared PRIVATE LINKER:--version-script=${exports},-Bsymbolic-functions)
target_compile_features(seqkern_shared INTERFACE cxx_std_20)
target_include_directories(seqkern_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(seqkern_shared PROPERTIES
  OUTPUT_NAME seqkern
  EXPORT_NAME seqkern
  VERSION ${PROJECT_VERSION}
  SOVERSION 0.1  # Not the version: it changes only when built C programs would stop working.
  LINK_DEPENDS ${exports})

set(links "")
if(SEQKERN_PORTABLE_WHEEL)
  set(links NAMELINK_SKIP)  # See wheel.cmake.
endif()
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/seqkern)
install(TARGETS seqkern_shared EXPORT seqkern LIBRARY ${links} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/seqkern TYPE INCLUDE)
install(EXPORT seqkern NAMESPACE seqkern:: FILE seqkernConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(seqkernConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/seqkernConfigVersion.cmake DESTINATION ${package_dir})

# Its paths are relative to itself, so that the installation can be moved.
file(RELATIVE_PATH includes_from_libs ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/seqkern.pc.in seqkern.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/seqkern.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
