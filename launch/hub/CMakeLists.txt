find_package(CURL REQUIRED GLOBAL)
find_package(OpenSSL REQUIRED COMPONENTS Crypto GLOBAL)

gorgon_library(hub LINKS gorgon_core)
target_link_libraries(gorgon_hub PRIVATE CURL::libcurl OpenSSL::Crypto)
