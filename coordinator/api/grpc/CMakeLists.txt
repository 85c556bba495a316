find_package(ZLIB REQUIRED GLOBAL)

# KServe is a second service of the same server.
file(GLOB kserve_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ../kserve/*.cpp)
gorgon_library(rpc SOURCES ${kserve_sources} LINKS gorgon_gateway)
target_link_libraries(gorgon_rpc PRIVATE gorgon_proto ZLIB::ZLIB)
