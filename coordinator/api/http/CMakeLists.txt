find_package(Boost 1.74 REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-core)

gorgon_library(http LINKS gorgon_gateway)
target_link_libraries(gorgon_http PRIVATE gorgon_openai Boost::headers OpenSSL::SSL PkgConfig::PROMETHEUS)
