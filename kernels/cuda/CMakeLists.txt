gorgon_library(cuda APART LINKS gorgon_kernels)
target_link_libraries(gorgon_cuda PRIVATE CUDA::cudart_static CUDA::cublasLt ${CMAKE_DL_LIBS})
target_compile_definitions(gorgon_cuda PUBLIC GORGON_HAS_CUDA)
# As on the host: two instances of one kernel must not round differently.
target_compile_options(gorgon_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>)
