# A project that uses treadle: an installed copy, or with -DTREADLE_SOURCE=<checkout> its source.
cmake_minimum_required(VERSION 3.25)
project(treadle_example LANGUAGES CXX)

if(TREADLE_SOURCE)
  add_subdirectory(${TREADLE_SOURCE} treadle EXCLUDE_FROM_ALL)
else()
  find_package(treadle REQUIRED)
endif()

add_executable(matmul_bias ../cpp/matmul_bias.cpp)
target_link_libraries(matmul_bias PRIVATE treadle::treadle)
