# The emulated device: one library that stands in for both libcuda and libnvrtc. See docs/emulator.md.
include(CheckCXXCompilerFlag)

file(GLOB sources CONFIGURE_DEPENDS api/*.cpp machine/*.cpp models/*.cpp)
add_library(treadle_emulator SHARED ${sources})
target_include_directories(treadle_emulator PRIVATE . ${PROJECT_SOURCE_DIR}/kernels)
target_link_libraries(treadle_emulator PRIVATE treadle_cuda_headers ${CMAKE_DL_LIBS})

# Compiled kernels link to the models, so those are exported. A fortified longjmp refuses to change stacks.
set_target_properties(treadle_emulator PROPERTIES CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_compile_options(treadle_emulator PRIVATE -O2 -march=native -U_FORTIFY_SOURCE -fno-strict-aliasing
                                                -fno-semantic-interposition -Wall -Wextra -Wno-unknown-pragmas)
target_link_options(treadle_emulator PRIVATE -Wl,-Bsymbolic)
set_source_files_properties(models/tensor_core.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;-ffp-contract=fast")

# Kernels are compiled for this processor, so the kernel cache must know which one it is.
set(kernel_compiler ${CMAKE_CXX_COMPILER} -march=native)
execute_process(COMMAND ${kernel_compiler} -dM -E -xc++ /dev/null OUTPUT_VARIABLE host_macros COMMAND_ERROR_IS_FATAL ANY)
string(SHA1 host_identity "${host_macros}")
check_cxx_compiler_flag(-ftrivial-auto-var-init=pattern TREADLE_CAN_POISON_LOCALS)
if(TREADLE_CAN_POISON_LOCALS)
  list(APPEND kernel_compiler -ftrivial-auto-var-init=pattern)
endif()
list(JOIN kernel_compiler "\",\"" kernel_compiler)
set_property(SOURCE api/nvrtc.cpp PROPERTY COMPILE_DEFINITIONS
  TREADLE_HOST_COMPILER="${kernel_compiler}"
  TREADLE_HOST_IDENTITY="${host_identity}"
  TREADLE_EMULATOR_DIRECTORY="${CMAKE_CURRENT_SOURCE_DIR}")
