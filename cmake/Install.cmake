# What `cmake --install` and the packages hold.

install(TARGETS gorgon RUNTIME DESTINATION bin)
install(DIRECTORY heads proto python examples deploy/slurm DESTINATION share/gorgon OPTIONAL USE_SOURCE_PERMISSIONS
        PATTERN CMakeLists.txt EXCLUDE PATTERN __pycache__ EXCLUDE)
install(DIRECTORY docs DESTINATION share/doc/gorgon OPTIONAL)
install(FILES README.md LICENSE NOTICE.md DESTINATION share/doc/gorgon OPTIONAL)

# An RPATH, unlike a RUNPATH, also serves the bundled libraries' own needs.
set_target_properties(gorgon PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/gorgon" INSTALL_RPATH_USE_LINK_PATH ON)
target_link_options(gorgon PRIVATE LINKER:--disable-new-dtags)

# `--component libraries` adds what a machine without our Debian packages lacks. The C and C++ runtimes,
# MPI and NVIDIA's libraries must be the host's own.
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES EXECUTABLES $<TARGET_FILE:gorgon> RESOLVED_DEPENDENCIES_VAR libraries
       PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|mvec|dl|rt|pthread|resolv|gcc_s|stdc\\+\\+|mpi)\\.so"
                           "^lib(cuda|cublas|nccl|nv)")
  file(INSTALL ${libraries} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib/gorgon FOLLOW_SYMLINK_CHAIN MESSAGE_NEVER)
]] COMPONENT libraries EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The Gorgon developers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "LLM inference over MPI ranks, with exact Medusa speculation")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "Serves Llama-family models over gRPC and HTTP, and runs batch files.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "openmpi-bin, ca-certificates")
include(CPack)
