cmake_minimum_required(VERSION 3.24)
project(gorgon VERSION 0.1.0 LANGUAGES C CXX)

set(GORGON_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO (if nvcc is there)")
option(GORGON_TESTS "Build the tests" ON)
option(GORGON_WERROR "Treat warnings as errors" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Targets.cmake)

foreach(folder proto core kernels comm worker coordinator launch tools cli)
  add_subdirectory(${folder})
endforeach()

include(cmake/Install.cmake)

if(GORGON_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
