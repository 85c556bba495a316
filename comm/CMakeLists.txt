set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)

gorgon_library(comm LINKS gorgon_kernels)
target_link_libraries(gorgon_comm PRIVATE MPI::MPI_CXX)

if(GORGON_HAS_CUDA)
  find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR} $ENV{NCCL_HOME}/lib REQUIRED)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} $ENV{NCCL_HOME}/include REQUIRED)
  target_link_libraries(gorgon_comm PRIVATE gorgon_cuda CUDA::cudart_static ${NCCL_LIBRARY})
  target_include_directories(gorgon_comm SYSTEM PRIVATE ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
endif()
