execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# Outside a wheel build the binaries go into the source package, so that PYTHONPATH=python works.
if(SKBUILD)
  set(package ${CMAKE_CURRENT_BINARY_DIR}/treadle)
else()
  set(package ${CMAKE_CURRENT_SOURCE_DIR}/treadle)
endif()

add_custom_command(OUTPUT ${package}/libtreadle.so
  COMMAND ${CMAKE_COMMAND} -E make_directory ${package}
  COMMAND ${CMAKE_COMMAND} -E rm -f ${package}/libtreadle.so
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:treadle> ${package}/libtreadle.so
  DEPENDS treadle)
add_custom_target(treadle_package_library ALL DEPENDS ${package}/libtreadle.so)

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(_compiled_module STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN treadle ${sources})
target_link_libraries(_compiled_module PRIVATE treadle)
target_compile_definitions(_compiled_module PRIVATE TREADLE_VERSION="${PROJECT_VERSION}")
# GCC 12 takes an empty std::optional argument for an uninitialised vector.
target_compile_options(_compiled_module PRIVATE -Wall -Wextra $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
add_dependencies(_compiled_module treadle_package_library)
set_target_properties(_compiled_module PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON LINK_DEPENDS_NO_SHARED ON)

# Imported first, we would load the system's libstdc++, and a PyTorch that needs its own newer one would then fail.
include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ TREADLE_HAS_STATIC_LIBSTDCXX)
if(TREADLE_HAS_STATIC_LIBSTDCXX)
  foreach(target treadle _compiled_module)
    target_link_options(${target} PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL LINKER:-Bsymbolic)
  endforeach()
endif()

nanobind_add_stub(treadle_stub MODULE _compiled_module OUTPUT ${package}/_compiled_module.pyi
  PYTHON_PATH ${package} DEPENDS _compiled_module INCLUDE_PRIVATE)

if(SKBUILD)
  install(TARGETS _compiled_module DESTINATION .)
  install(FILES ${package}/_compiled_module.pyi DESTINATION .)
endif()
