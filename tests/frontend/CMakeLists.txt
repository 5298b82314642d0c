# test_programs.py compiles these as a user would. This target only gives clang-tidy and editors their flags.
file(GLOB_RECURSE programs CONFIGURE_DEPENDS *.cpp ${PROJECT_SOURCE_DIR}/examples/*.cpp)
add_library(treadle_programs OBJECT EXCLUDE_FROM_ALL ${programs})
target_link_libraries(treadle_programs PRIVATE treadle treadle_cuda_headers)
