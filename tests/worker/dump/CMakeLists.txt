foreach(tool dump_logits dump_last_logits dump_drafts)
  add_executable(${tool} ${tool}.cpp)
  target_link_libraries(${tool} PRIVATE gorgon_cli)
endforeach()
