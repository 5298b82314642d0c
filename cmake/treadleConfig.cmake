include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/treadleTargets.cmake)

# The original's target.
if(NOT TARGET cudnn_frontend)
  add_library(cudnn_frontend ALIAS treadle::treadle)
endif()
