# The package, importable from build/python. It keeps to the stable ABI, so that one build loads on
# any CPython from 3.10 up. The buffer protocol joined that ABI in 3.11, unchanged from 3.10, so only
# a build with the headers of 3.10 is for that release alone.
find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
require(Python_FOUND "Python 3.10 or later, with its headers")
set(package_dir ${PROJECT_BINARY_DIR}/python/gpupool)

sources_in(native_sources native)
add_library(python_native MODULE ${native_sources})
target_include_directories(python_native SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
if(Python_VERSION VERSION_GREATER_EQUAL 3.11)
  target_compile_definitions(python_native PRIVATE Py_LIMITED_API=0x030B0000)
endif()
target_link_libraries(python_native PRIVATE gpupool common)
set_target_properties(python_native PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package_dir})

file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/gpupool
  gpupool/*.py gpupool/*.pyi gpupool/py.typed)
# The links are made anew, so that none is left of a module that has gone.
file(GLOB_RECURSE old_files ${package_dir}/*)
foreach(old_file IN LISTS old_files)
  if(IS_SYMLINK ${old_file})
    file(REMOVE ${old_file})
  endif()
endforeach()
file(MAKE_DIRECTORY ${package_dir}/torch)
foreach(module IN LISTS modules)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/gpupool/${module} ${package_dir}/${module} SYMBOLIC)
endforeach()

# Two modules are generated from the public headers. pycparser is pure Python, so any interpreter
# can use the one that pip puts on the prefix path, or Debian's.
find_path(PYCPARSER_DIR pycparser/c_parser.py
  HINTS ${CMAKE_PREFIX_PATH} ${Python_SITELIB} PATHS /usr/lib/python3/dist-packages)
require(PYCPARSER_DIR pycparser)
set(header_dir ${PROJECT_SOURCE_DIR}/client/include/gpupool)
file(GLOB generator_inputs CONFIGURE_DEPENDS bindings/*.py ${header_dir}/*.h)
set(generated_modules ${package_dir}/_abi.py ${package_dir}/_records.py)
add_custom_command(OUTPUT ${generated_modules} DEPENDS ${generator_inputs} VERBATIM
  COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=${PYCPARSER_DIR}
    ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/bindings/generate.py
    ${CMAKE_C_COMPILER} ${header_dir}/gpupool.h ${package_dir})
add_custom_target(python_bindings DEPENDS ${generated_modules})
add_dependencies(python_native python_bindings)

# What a wheel has besides the modules of gpupool/. It cannot hold links, so the library is there
# once.
if(SKBUILD)
  set_target_properties(gpupool PROPERTIES VERSION 0)
  set_target_properties(python_native PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  set_target_properties(cli gpupool-dra PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
  install(TARGETS python_native DESTINATION gpupool)
  install(FILES ${generated_modules} DESTINATION gpupool)
  install(TARGETS gpupool LIBRARY DESTINATION gpupool/lib NAMELINK_SKIP)
  install(TARGETS gpupoold gpupool-vault gpupool-dra cli DESTINATION gpupool/bin)
  install_companions(gpupool/bin)
  install_manuals(${SKBUILD_DATA_DIR}/share ${SKBUILD_DATA_DIR}/share/man cli gpupoold gpupool-vault gpupool-dra)
  install(FILES _gpupool_programs.py DESTINATION .)
endif()
