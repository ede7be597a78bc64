cmake_minimum_required(VERSION 3.22)

file(STRINGS client/include/gpupool/client.h version_line REGEX "#define GPUPOOL_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
include(cmake/Missing.cmake)
if(NOT CMAKE_C_COMPILER AND NOT DEFINED ENV{CC} AND NOT CMAKE_TOOLCHAIN_FILE)
  find_program(compiler NAMES cc gcc clang NO_CACHE)
  require(compiler "a C compiler")
endif()
project(gpupool VERSION ${version} DESCRIPTION "Leased GPU memory over gRPC" LANGUAGES C)

option(GPUPOOL_BUILD_TESTS "Build the examples and the tests" ON)
option(GPUPOOL_BUILD_PYTHON "Build the Python package" ${GPUPOOL_BUILD_TESTS})
option(GPUPOOL_CHECK_INVARIANTS "Check invariants, and have the daemon recount its ledger as it runs" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Protos.cmake)
include(cmake/Companions.cmake)

# What all of the project's own code is compiled with.
add_library(settings INTERFACE)
target_include_directories(settings INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_definitions(settings INTERFACE _GNU_SOURCE OPENSSL_API_COMPAT=10101 PROJECT_VERSION="${PROJECT_VERSION}")
target_compile_options(settings INTERFACE
  -Wall -Wextra -Wshadow -Wconversion -Wformat=2 -Wmissing-prototypes -fstack-protector-strong
  -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
# Before 2.34, glibc keeps dlopen and the timers in libraries of their own.
target_link_libraries(settings INTERFACE Threads::Threads ${CMAKE_DL_LIBS} rt)
if(GPUPOOL_CHECK_INVARIANTS)
  target_compile_definitions(settings INTERFACE GPUPOOL_CHECK_INVARIANTS)
endif()

# The C files in some folders and below them.
function(sources_in variable)
  list(TRANSFORM ARGN APPEND /*.c OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${patterns})
  set(${variable} ${files} PARENT_SCOPE)
endfunction()

add_subdirectory(common)
add_subdirectory(server)
add_subdirectory(client)
add_subdirectory(client/dra)
add_subdirectory(tests/fake_cuda)
if(GPUPOOL_BUILD_PYTHON)
  add_subdirectory(client/python)
endif()
# A wheel has a layout of its own.
if(NOT SKBUILD)
  include(cmake/Install.cmake)
endif()
if(GPUPOOL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
