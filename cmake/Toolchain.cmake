# Compilers, their flags, and whether CUDA takes part.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")

find_program(CCACHE ccache)
if(CCACHE)
  # Paths relative to the checkout let every clone share one cache.
  set(launcher env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${launcher} ${CCACHE})
  # These let ccache take precompiled headers, and spare it a run of the preprocessor.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${launcher} CCACHE_SLOPPINESS=pch_defines,time_macros CCACHE_DEPEND=1 ${CCACHE})
endif()

find_program(MOLD mold)
if(MOLD AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 12.1)
  add_link_options(-fuse-ld=mold)
endif()

# The compiler may not choose which products to fuse: a row's result must not depend on its loop.
# All sources get -pthread, since those that share a precompiled header must agree on it.
set(host_flags -Wall -Wextra -Wshadow -ffp-contract=off -pthread)
if(GORGON_WERROR)
  list(APPEND host_flags -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>")

set(GORGON_HAS_CUDA OFF)
if(GORGON_CUDA)
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin)
  if(CMAKE_CUDA_COMPILER)
    set(GORGON_HAS_CUDA ON)
  elseif(NOT GORGON_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "GORGON_CUDA is on, but nvcc was not found. Put it on PATH or set CUDA_HOME.")
  endif()
endif()

if(GORGON_HAS_CUDA)
  # 80 also embeds PTX, which later cards compile for themselves. Only 90a has wgmma.
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80 90a-real)
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit 12.9 REQUIRED)
  set(CMAKE_CUDA_FLAGS_RELEASE "-O3")
  # CMake 3.25.1 does not know how to ask nvcc for C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_STANDARD 20)
  set(cuda_flags --expt-relaxed-constexpr -Xcompiler=-Wall,-Wextra)
  if(GORGON_WERROR)
    list(APPEND cuda_flags -Werror=all-warnings -Xcompiler=-Werror)
  endif()
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
else()
  message(STATUS "Building without CUDA: CPU backend only")
endif()
