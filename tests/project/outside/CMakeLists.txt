# A project that uses an installed gpupool.
cmake_minimum_required(VERSION 3.16)
project(outside CXX)
find_package(gpupool 0.1 REQUIRED)
add_executable(outside outside.cpp)
target_compile_options(outside PRIVATE -Wall -Wextra -Wpedantic -Werror)
target_link_libraries(outside PRIVATE gpupool::gpupool)
