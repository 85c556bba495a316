if(GORGON_HAS_CUDA)
  gorgon_test(cuda LINKS gorgon_cuda gorgon_cpu gorgon_worker)
  target_compile_options(cuda_test PRIVATE -Wno-missing-field-initializers)
endif()
