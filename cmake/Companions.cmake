# What is installed with the programs, both in an ordinary tree and in a wheel.

# The programs look for these from their own folder, so the build folder has the same layout.
set(demo_files ${PROJECT_SOURCE_DIR}/client/cli/commands/demo/demo.sh ${PROJECT_SOURCE_DIR}/examples/train-step.trace)
foreach(file IN LISTS demo_files)
  get_filename_component(name ${file} NAME)
  configure_file(${file} ${PROJECT_BINARY_DIR}/share/gpupool/${name} COPYONLY)
endforeach()

# The demo, and the driver of gpupoold --simulate.
function(install_companions bin_folder)
  cmake_path(GET bin_folder PARENT_PATH top)
  cmake_path(APPEND top share gpupool OUTPUT_VARIABLE demo_folder)
  cmake_path(APPEND top lib gpupool simulated OUTPUT_VARIABLE driver_folder)
  install(FILES ${demo_files} DESTINATION ${demo_folder})
  install(TARGETS simulated_cuda simulated_nvml simulated_machine
    LIBRARY DESTINATION ${driver_folder} NAMELINK_SKIP)
endfunction()

# install_manuals(DATA_FOLDER MAN_FOLDER TARGET...): each program prints its own page and completions.
function(install_manuals data_folder man_folder)
  if(CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
    message(WARNING "Without CMAKE_CROSSCOMPILING_EMULATOR, there are no man pages or completions")
    return()
  endif()
  set(built ${PROJECT_BINARY_DIR}/manuals)
  file(MAKE_DIRECTORY ${built})
  set(formats man bash zsh fish)
  foreach(target IN LISTS ARGN)
    get_target_property(program ${target} OUTPUT_NAME)
    if(NOT program)
      set(program ${target})
    endif()
    set(names ${program}.1 ${program} _${program} ${program}.fish)
    set(folders ${man_folder}/man1 ${data_folder}/bash-completion/completions
      ${data_folder}/zsh/site-functions ${data_folder}/fish/vendor_completions.d)
    foreach(format name folder IN ZIP_LISTS formats names folders)
      add_custom_command(OUTPUT ${built}/${name} DEPENDS ${target} VERBATIM
        COMMAND ${target} --generate ${format} > ${built}/${name})
      install(FILES ${built}/${name} DESTINATION ${folder})
      list(APPEND outputs ${built}/${name})
    endforeach()
    # Debian's and Ubuntu's zsh do not look in /usr/share/zsh/site-functions.
    install(FILES ${built}/_${program} DESTINATION ${data_folder}/zsh/vendor-completions)
  endforeach()
  add_custom_target(generate_manuals ALL DEPENDS ${outputs})
endfunction()
