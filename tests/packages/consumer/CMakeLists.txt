# A project in one language that finds an installed seqkern.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES ${LANGUAGE})

find_package(seqkern 0.1 REQUIRED)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)  # As in a plugin. It would hide the templates of a careless header.
add_executable(consumer ${SOURCE})
target_link_libraries(consumer PRIVATE seqkern::seqkern)
