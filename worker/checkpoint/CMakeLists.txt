gorgon_library(checkpoint LINKS gorgon_kernels)
