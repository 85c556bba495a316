find_package(hwy REQUIRED GLOBAL)

gorgon_library(cpu APART LINKS gorgon_kernels)
target_link_libraries(gorgon_cpu PRIVATE hwy::hwy)
