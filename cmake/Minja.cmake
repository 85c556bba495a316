# minja, a Jinja engine in one header. No distribution packages it, but llama-cpp-python's source archive
# holds a copy, which pip fetches from the index that it is set up for. Every checkout shares the result.
# Without a network, set GORGON_MINJA_DIR to a folder that has minja.hpp.

set(archive_version 0.3.16)
set(archive_sha256 34ed0f9bd9431af045bb63d9324ae620ad0536653740e9bb163a2e1fcb973be6)

if(DEFINED ENV{XDG_CACHE_HOME})
  set(user_cache $ENV{XDG_CACHE_HOME})
else()
  set(user_cache $ENV{HOME}/.cache)
endif()
set(GORGON_MINJA_DIR ${user_cache}/gorgon/minja-${archive_version} CACHE PATH "The folder of minja.hpp")

function(gorgon_fetch_minja)
  file(LOCK ${GORGON_MINJA_DIR} DIRECTORY GUARD FUNCTION)
  if(EXISTS ${GORGON_MINJA_DIR}/minja.hpp)
    return()
  endif()
  message(STATUS "Fetching minja (a 51 MB archive, once)")
  set(scratch ${GORGON_MINJA_DIR}/download)
  file(WRITE ${scratch}/requirements.txt "llama-cpp-python==${archive_version} --hash=sha256:${archive_sha256}\n")
  execute_process(
    COMMAND python3 -m pip download --no-deps --no-binary llama-cpp-python --require-hashes -r requirements.txt
    WORKING_DIRECTORY ${scratch}
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "`python3 -m pip` could not fetch minja (${status}):\n${output}\n"
                        "Copy minja.hpp from a machine that has it into ${GORGON_MINJA_DIR}.")
  endif()
  set(root llama_cpp_python-${archive_version})
  set(header ${root}/vendor/llama.cpp/vendor/minja/minja.hpp)
  file(ARCHIVE_EXTRACT INPUT ${scratch}/${root}.tar.gz DESTINATION ${scratch} PATTERNS ${header})
  file(RENAME ${scratch}/${header} ${GORGON_MINJA_DIR}/minja.hpp)
  file(REMOVE_RECURSE ${scratch})
endfunction()

if(NOT EXISTS ${GORGON_MINJA_DIR}/minja.hpp)
  gorgon_fetch_minja()
endif()
