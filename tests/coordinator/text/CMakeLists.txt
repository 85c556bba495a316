# The Python tests drive this program, to set our text code beside Hugging Face's and Google's.
add_executable(text_tool tool/text_tool.cpp)
target_link_libraries(text_tool PRIVATE gorgon_text gorgon_openai gorgon_hub gorgon_eval)
target_compile_options(text_tool PRIVATE -O0)
