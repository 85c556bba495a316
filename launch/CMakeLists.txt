add_subdirectory(hub)

gorgon_library(launch LINKS gorgon_worker gorgon_coordinator gorgon_cpu gorgon_hub)
if(GORGON_HAS_CUDA)
  target_link_libraries(gorgon_launch PUBLIC gorgon_cuda)
endif()
target_compile_definitions(gorgon_launch PRIVATE GORGON_VERSION="${PROJECT_VERSION}")
