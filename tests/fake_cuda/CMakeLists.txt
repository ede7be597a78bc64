add_library(fake_cuda_objects OBJECT
  driver.c objects.c memory.c physical.c host.c contents.c streams.c captures.c bus.c traps.c)
add_library(fake_nvml_objects OBJECT nvml.c nvml_unsupported.c)
target_link_libraries(fake_cuda_objects PRIVATE common cuda_headers)
target_link_libraries(fake_nvml_objects PRIVATE common cuda_headers)

# The targets NAME_cuda and NAME_nvml, and NAME_machine, which they share.
function(add_driver name folder)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
  add_library(${name}_machine SHARED machine.c usage.c faults.c)
  target_link_libraries(${name}_machine PUBLIC common)
  foreach(part cuda nvml)
    add_library(${name}_${part} SHARED $<TARGET_OBJECTS:fake_${part}_objects>)
    target_link_libraries(${name}_${part} PRIVATE ${name}_machine)
  endforeach()
  set_target_properties(${name}_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
  set_target_properties(${name}_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1)
endfunction()

# The copy that gpupoold --simulate loads. Its GPUs always say that they are simulated.
add_driver(simulated lib/gpupool/simulated)
target_compile_definitions(simulated_machine PRIVATE IS_SHIPPED=1)
set_target_properties(simulated_cuda simulated_nvml PROPERTIES INSTALL_RPATH "$ORIGIN")
add_dependencies(gpupoold simulated_cuda simulated_nvml)

if(GPUPOOL_BUILD_TESTS)
  add_driver(fake fake_cuda)
  add_library(fake_runtime SHARED runtime.c)
  set_target_properties(fake_runtime PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake_cuda)
  target_link_libraries(fake_runtime PRIVATE fake_cuda fake_machine cuda_headers ${CMAKE_DL_LIBS})
endif()
