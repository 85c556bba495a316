find_package(OpenSSL REQUIRED GLOBAL)

gorgon_library(gateway LINKS gorgon_coordinator)
target_link_libraries(gorgon_gateway PRIVATE OpenSSL::SSL)
target_compile_definitions(gorgon_gateway PRIVATE GORGON_VERSION="${PROJECT_VERSION}")
