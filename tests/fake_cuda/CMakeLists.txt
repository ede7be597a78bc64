set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake_cuda)

add_library(fake_machine SHARED machine.c usage.c faults.c)
target_link_libraries(fake_machine PUBLIC common)

add_library(fake_cuda SHARED
  driver.c objects.c memory.c physical.c host.c contents.c streams.c captures.c bus.c traps.c)
add_library(fake_nvml SHARED nvml.c nvml_unsupported.c)
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1)
target_link_libraries(fake_cuda PRIVATE fake_machine cuda_headers)
target_link_libraries(fake_nvml PRIVATE fake_machine cuda_headers)

add_library(fake_runtime SHARED runtime.c)
target_link_libraries(fake_runtime PRIVATE fake_cuda fake_machine cuda_headers ${CMAKE_DL_LIBS})
