find_package(OpenSSL REQUIRED GLOBAL)

gorgon_library(serving LINKS gorgon_coordinator)
target_link_libraries(gorgon_serving PRIVATE OpenSSL::SSL)
target_compile_definitions(gorgon_serving PRIVATE GORGON_VERSION="${PROJECT_VERSION}")
