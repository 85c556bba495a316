find_package(spdlog REQUIRED)
find_package(nlohmann_json REQUIRED GLOBAL)
find_package(Threads REQUIRED GLOBAL)

gorgon_library(core LINKS fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
target_link_libraries(gorgon_core PRIVATE spdlog::spdlog)
