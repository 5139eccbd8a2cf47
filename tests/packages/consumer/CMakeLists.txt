# A project in one language that finds an installed seqkern as docs/cpp.md says.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES ${LANGUAGE})

set(CMAKE_CXX_VISIBILITY_PRESET hidden)  # As in a plugin. It would hide the templates of a careless header.
add_executable(my_program ${SOURCE})
include(${MANUAL}/cpp.cmake)
