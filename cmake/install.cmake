# The headers, the libraries and the CMake package. In a wheel they go inside the Python package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(SKBUILD)
  set(libraries treadle)
  set(library_dir .)
  set(package_dir cmake)
else()
  set(libraries treadle treadle_static)
  set(library_dir ${CMAKE_INSTALL_LIBDIR})
  set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/treadle)
endif()

set_target_properties(treadle_static PROPERTIES EXPORT_NAME static)
install(TARGETS ${libraries} EXPORT treadle DESTINATION ${library_dir}
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${CMAKE_INSTALL_INCLUDEDIR}/compat)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT treadle NAMESPACE treadle:: FILE treadleTargets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(treadleConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/treadleConfig.cmake ${PROJECT_BINARY_DIR}/treadleConfigVersion.cmake DESTINATION ${package_dir})
