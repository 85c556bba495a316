find_package(ZLIB REQUIRED GLOBAL)

gorgon_library(prompts LINKS gorgon_openai)
target_link_libraries(gorgon_prompts PRIVATE ZLIB::ZLIB)
