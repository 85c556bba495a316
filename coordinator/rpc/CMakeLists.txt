find_library(GRPC_REFLECTION grpc++_reflection HINTS ${GRPC_LIBRARY_DIRS} REQUIRED)

gorgon_library(rpc LINKS gorgon_serving)
target_link_libraries(gorgon_rpc PRIVATE gorgon_proto ${GRPC_REFLECTION})
