# Stops the build, and says what to install.
function(stop_for_lack_of what)
  file(READ ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../tools/setup.sh setup)
  string(REGEX MATCH "BUILD_PACKAGES=\\(([^)]*)" match "${setup}")
  string(REGEX REPLACE "[ \n]+" " " packages "${CMAKE_MATCH_1}")
  message(FATAL_ERROR
    " gpupool cannot be compiled without ${what}.\n"
    " A wheel from a release needs no build tools. To compile on Debian 12, first run:\n"
    "     sudo apt install ${packages}\n"
    " On any other Linux, install micromamba, and in a clone of gpupool run:\n"
    "     ./run wheel && pip install build/wheel/*.whl")
endfunction()

# require(VARIABLE WHAT), after a search that sets the variable.
function(require variable what)
  if(NOT ${variable})
    stop_for_lack_of("${what}")
  endif()
endfunction()

macro(require_module name module)
  pkg_check_modules(${name} IMPORTED_TARGET ${module})
  require(${name}_FOUND "${module}")
endmacro()
