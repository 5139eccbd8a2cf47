# Writes embedded.cc, which holds every .cl file under this folder, into the working directory.
file(GLOB_RECURSE paths RELATIVE ${CMAKE_CURRENT_LIST_DIR} ${CMAKE_CURRENT_LIST_DIR}/*.cl)
set(code "#include \"opencl/embedded.h\"\n\nconst char* seqkern::opencl::embedded_source(std::string_view path) {\n")
foreach(path ${paths})
  file(READ ${CMAKE_CURRENT_LIST_DIR}/${path} text)
  string(APPEND code "  if (path == \"${path}\") return R\"embedded(${text})embedded\";\n")
endforeach()
file(WRITE embedded.cc "${code}  return nullptr;\n}\n")
