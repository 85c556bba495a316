gorgon_library(cuda LINKS gorgon_kernels)
