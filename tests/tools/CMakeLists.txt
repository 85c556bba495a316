add_executable(dump_logits dump_logits.cpp)
target_link_libraries(dump_logits PRIVATE gorgon_cli)
