find_package(ZLIB REQUIRED GLOBAL)

gorgon_library(jobs LINKS gorgon_coordinator gorgon_text gorgon_openai)
target_link_libraries(gorgon_jobs PRIVATE ZLIB::ZLIB)
