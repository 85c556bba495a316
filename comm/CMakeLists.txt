set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)

gorgon_library(comm LINKS gorgon_kernels)
target_link_libraries(gorgon_comm PRIVATE MPI::MPI_CXX)
