gorgon_library(comm LINKS gorgon_kernels)
