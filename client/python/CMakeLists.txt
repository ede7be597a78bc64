# The package, importable from build/python. It keeps to the stable ABI, so that one build loads on
# any CPython from 3.11 up.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
set(package_dir ${PROJECT_BINARY_DIR}/python/gpupool)

sources_in(native_sources native)
add_library(python_native MODULE ${native_sources})
target_include_directories(python_native SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
target_compile_definitions(python_native PRIVATE Py_LIMITED_API=0x030B0000)
target_link_libraries(python_native PRIVATE gpupool settings)
set_target_properties(python_native PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package_dir})

file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/gpupool
  gpupool/*.py gpupool/*.pyi gpupool/py.typed)
file(MAKE_DIRECTORY ${package_dir}/torch)
foreach(module IN LISTS modules)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/gpupool/${module} ${package_dir}/${module} SYMBOLIC)
endforeach()

# What a wheel has besides the modules. It cannot hold links, so the library is there once.
if(SKBUILD)
  set_target_properties(gpupool PROPERTIES VERSION 0)
  set_target_properties(python_native PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  set_target_properties(cli PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
  install(TARGETS python_native DESTINATION gpupool)
  install(TARGETS gpupool LIBRARY DESTINATION gpupool/lib NAMELINK_SKIP)
  install(TARGETS gpupoold cli DESTINATION gpupool/bin)
  install(FILES _gpupool_programs.py DESTINATION .)
endif()
