# What cmake --install gives, and the Debian package. An installed tree can be moved as a whole.
include(CMakePackageConfigHelpers)
set(packaging ${PROJECT_SOURCE_DIR}/packaging)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/gpupool)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(cli gpupool-dra PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
install(TARGETS gpupoold gpupool-vault gpupool-dra cli)
install(TARGETS gpupool EXPORT gpupool)
install(DIRECTORY client/include/gpupool TYPE INCLUDE)
install(DIRECTORY proto/gpupool DESTINATION ${CMAKE_INSTALL_DATADIR}/gpupool/proto)
install_companions(${CMAKE_INSTALL_BINDIR})
install_manuals(${CMAKE_INSTALL_DATADIR} ${CMAKE_INSTALL_MANDIR} cli gpupoold gpupool-vault gpupool-dra)
install(DIRECTORY docker/grafana DESTINATION ${CMAKE_INSTALL_DATADIR}/gpupool)
install(FILES README.md CHANGELOG.md LICENSE TYPE DOC)
install(DIRECTORY docs TYPE DOC)
install(FILES ${packaging}/gpupoold.service ${packaging}/gpupool-vault.service
  DESTINATION lib/systemd/system)

install(EXPORT gpupool NAMESPACE gpupool:: FILE gpupoolTargets.cmake DESTINATION ${package_dir})
file(RELATIVE_PATH package_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/cmake/gpupool ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${packaging}/gpupoolConfig.cmake.in gpupoolConfig.cmake @ONLY)
# Releases only add, so any later one will do.
write_basic_package_version_file(gpupoolConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/gpupoolConfig.cmake ${PROJECT_BINARY_DIR}/gpupoolConfigVersion.cmake
  DESTINATION ${package_dir})

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(RELATIVE_PATH pc_to_data ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_DATADIR})
configure_file(${packaging}/gpupool.pc.in gpupool.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/gpupool.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# A package that uses the system's libraries, for an image that is built from source.
include(${packaging}/package.cmake)
set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS passwd)
include(CPack)
