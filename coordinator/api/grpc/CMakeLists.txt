find_package(ZLIB REQUIRED GLOBAL)

gorgon_library(rpc LINKS gorgon_gateway)
# KServe is a second service of the same server.
file(GLOB kserve_sources CONFIGURE_DEPENDS ../kserve/*.cpp)
target_sources(gorgon_rpc PRIVATE ${kserve_sources})
target_link_libraries(gorgon_rpc PRIVATE gorgon_proto ZLIB::ZLIB)
