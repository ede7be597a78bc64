find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
# Debian's CMake package for gRPC demands the C++ plugin, so it is found through pkg-config.
pkg_check_modules(grpc REQUIRED IMPORTED_TARGET grpc gpr)
pkg_check_modules(protobuf_c REQUIRED IMPORTED_TARGET libprotobuf-c)
pkg_check_modules(uv REQUIRED IMPORTED_TARGET libuv>=1.44)
pkg_check_modules(crypto REQUIRED IMPORTED_TARGET libcrypto>=3)
pkg_check_modules(ssl REQUIRED IMPORTED_TARGET libssl>=3)
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(inih REQUIRED IMPORTED_TARGET inih)
pkg_check_modules(systemd REQUIRED IMPORTED_TARGET libsystemd)
pkg_check_modules(http REQUIRED IMPORTED_TARGET libmicrohttpd)
find_path(XXHASH_HEADER_DIR xxhash.h REQUIRED)
add_library(xxhash_header INTERFACE)
target_include_directories(xxhash_header SYSTEM INTERFACE ${XXHASH_HEADER_DIR})
find_program(PROTOC_C protoc-c REQUIRED)
find_path(GRPC_PROTO_DIR grpc/health/v1/health.proto PATHS /usr/share/grpc-proto REQUIRED)
find_path(PROTOBUF_PROTO_DIR google/protobuf/duration.proto REQUIRED)

# Only headers are needed: the driver is opened at run time. ./run takes those that the machine
# lacks from NVIDIA's wheels, and pip puts those wheels on the prefix path.
list(TRANSFORM CMAKE_PREFIX_PATH APPEND /nvidia/cu13/include OUTPUT_VARIABLE cuda_hints)
list(APPEND cuda_hints $ENV{CUDA_HOME}/include /usr/local/cuda/include
  ${PROJECT_SOURCE_DIR}/.deps/nvidia/cu13/include)
find_path(CUDA_HEADER_DIR cuda.h HINTS ${cuda_hints} REQUIRED)
find_path(NVML_HEADER_DIR nvml.h HINTS ${cuda_hints} REQUIRED)
add_library(cuda_headers INTERFACE)
target_include_directories(cuda_headers SYSTEM INTERFACE ${CUDA_HEADER_DIR} ${NVML_HEADER_DIR})
