find_package(PkgConfig REQUIRED)
# pkg_check_modules() would ask a dozen questions, and each takes a second to walk Abseil's parts.
foreach(kind cflags libs)
  if(NOT DEFINED grpc_${kind})
    execute_process(COMMAND ${PKG_CONFIG_EXECUTABLE} --${kind} grpc++ protobuf OUTPUT_VARIABLE flags
                    COMMAND_ERROR_IS_FATAL ANY)
    separate_arguments(flags UNIX_COMMAND "${flags}")
    set(grpc_${kind} "${flags}" CACHE INTERNAL "")
  endif()
endforeach()
find_program(PROTOC protoc REQUIRED)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)

set(out ${CMAKE_CURRENT_BINARY_DIR})
set(sources ${out}/gorgon/v1/gorgon.grpc.pb.cc)  # For the client. The server needs only messages.
foreach(name gorgon/v1/gorgon inference/kserve health reflection)
  set(proto ${CMAKE_CURRENT_SOURCE_DIR}/${name}.proto)
  add_custom_command(
    OUTPUT ${out}/${name}.pb.cc ${out}/${name}.pb.h ${out}/${name}.grpc.pb.cc ${out}/${name}.grpc.pb.h
    COMMAND ${PROTOC} -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${out} --grpc_out=${out}
            --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${proto}
    DEPENDS ${proto})
  list(APPEND sources ${out}/${name}.pb.cc)
endforeach()

add_library(gorgon_proto STATIC ${sources})
target_include_directories(gorgon_proto SYSTEM PUBLIC ${out})
target_compile_options(gorgon_proto PUBLIC ${grpc_cflags})
target_link_libraries(gorgon_proto PUBLIC ${grpc_libs})
# Generated code is not ours to warn about.
set_target_properties(gorgon_proto PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(gorgon_proto PRIVATE -w -O1)
