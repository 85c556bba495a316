if(GORGON_HAS_CUDA)
  add_executable(product_sweep product_sweep.cpp)
  target_link_libraries(product_sweep PRIVATE gorgon_cuda CUDA::cudart_static)
endif()
