find_package(ZLIB REQUIRED GLOBAL)

gorgon_library(eval LINKS gorgon_coordinator)
target_link_libraries(gorgon_eval PRIVATE ZLIB::ZLIB)
