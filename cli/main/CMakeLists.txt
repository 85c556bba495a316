add_executable(gorgon main.cpp)
target_link_libraries(gorgon PRIVATE gorgon_cli)
