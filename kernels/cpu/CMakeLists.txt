find_package(hwy REQUIRED GLOBAL)

gorgon_library(cpu LINKS gorgon_kernels)
target_link_libraries(gorgon_cpu PRIVATE hwy::hwy)
