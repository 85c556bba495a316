gorgon_test(exactness LINKS gorgon_worker gorgon_coordinator gorgon_cpu)
if(GORGON_HAS_CUDA)
  target_link_libraries(exactness_test PRIVATE gorgon_cuda)
endif()
