add_executable(gorgon main.cpp)
target_link_libraries(gorgon PRIVATE gorgon_cli)

# The program looks for the shipped heads beside its folder, and in it.
cmake_path(GET PROJECT_BINARY_DIR PARENT_PATH above_build)
if(NOT above_build STREQUAL PROJECT_SOURCE_DIR)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/heads ${PROJECT_BINARY_DIR}/heads SYMBOLIC)
endif()
