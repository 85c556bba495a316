gorgon_library(cpu LINKS gorgon_kernels)
