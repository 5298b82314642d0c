file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/*)
add_custom_command(
  OUTPUT embedded_kernels.inc
  COMMAND ${CMAKE_COMMAND} -DKERNEL_DIR=${PROJECT_SOURCE_DIR}/kernels -DOUTPUT=embedded_kernels.inc
          -P ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake
  DEPENDS ${kernel_files} ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake)

add_custom_target(treadle_embedded_kernels DEPENDS embedded_kernels.inc)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(treadle_objects OBJECT ${sources})
add_dependencies(treadle_objects treadle_embedded_kernels)
target_include_directories(treadle_objects PUBLIC
  . ${CMAKE_CURRENT_BINARY_DIR} ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/kernels)
target_link_libraries(treadle_objects PUBLIC treadle_fmt treadle_eigen treadle_json treadle_nvtx treadle_cuda_headers)
target_compile_definitions(treadle_objects PRIVATE
  TREADLE_VERSION="${PROJECT_VERSION}" TREADLE_LOGGING=$<BOOL:${TREADLE_LOGGING}>)
target_compile_options(treadle_objects PRIVATE -Wall -Wextra -Wno-missing-field-initializers -Wno-unknown-pragmas)

target_precompile_headers(treadle_objects PRIVATE
  <algorithm> <array> <cmath> <functional> <map> <memory> <optional> <span> <string> <unordered_map> <variant> <vector>
  <fmt/base.h>)

# The CPU engine's loops are written for the vectoriser. Everything else runs once for each graph.
file(GLOB cpu_sources engines/cpu/*.cpp)
set(cpu_options -O3 -fno-math-errno -fno-trapping-math)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  list(APPEND cpu_options -march=x86-64-v3)
endif()
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS "${cpu_options}" SKIP_PRECOMPILE_HEADERS ON)

add_library(treadle SHARED $<TARGET_OBJECTS:treadle_objects>)
add_library(treadle_static STATIC $<TARGET_OBJECTS:treadle_objects>)
foreach(library treadle treadle_static)
  target_include_directories(${library} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include/compat>)
  target_compile_definitions(${library} INTERFACE TREADLE_LINKED)
  target_compile_features(${library} INTERFACE cxx_std_17)
  target_link_libraries(${library} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
endforeach()
target_link_options(treadle PRIVATE -Wl,--no-undefined)
add_library(treadle::treadle ALIAS treadle)
add_library(treadle::static ALIAS treadle_static)
add_library(cudnn_frontend ALIAS treadle)
