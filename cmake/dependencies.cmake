# Every dependency is headers only. Each is sought in the Python environment, where pip puts it, then in the CUDA
# toolkit and on the system.
find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module Development.SABIModule)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE python_path)

function(treadle_find_headers target header)
  find_path(TREADLE_INCLUDE_${target} ${header} REQUIRED
    HINTS ${python_path} ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
    PATH_SUFFIXES ${ARGN} include)
  add_library(${target} INTERFACE)
  target_include_directories(${target} SYSTEM INTERFACE ${TREADLE_INCLUDE_${target}})
endfunction()

treadle_find_headers(treadle_fmt fmt/base.h cmeel.prefix/include)
treadle_find_headers(treadle_eigen Eigen/Core cmeel.prefix/include/eigen3 eigen3)
treadle_find_headers(treadle_json nlohmann/json.hpp nlohmann_json/include)
treadle_find_headers(treadle_driver cuda.h nvidia/cu13/include)
treadle_find_headers(treadle_nvrtc nvrtc.h nvidia/cu13/include)
treadle_find_headers(treadle_nvtx nvtx3/nvToolsExt.h nvidia/cu13/include)

add_library(treadle_cuda_headers INTERFACE)
target_link_libraries(treadle_cuda_headers INTERFACE treadle_driver treadle_nvrtc)
