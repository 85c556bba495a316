# Sources that no distribution packages come from archives that pip fetches, from the index that it is set
# up for. Every checkout shares the results.
include_guard()

if(DEFINED ENV{XDG_CACHE_HOME})
  set(user_cache $ENV{XDG_CACHE_HOME})
else()
  set(user_cache $ENV{HOME}/.cache)
endif()
set(GORGON_SOURCES_DIR ${user_cache}/gorgon CACHE PATH "Where fetched sources are kept")

# gorgon_source_archive(RESULT PACKAGE VERSION SHA256 PATH...): sets RESULT to a folder that holds those
# paths of the package's source archive.
function(gorgon_source_archive result package version sha256)
  string(REPLACE "-" "_" root ${package})
  set(root ${root}-${version})
  set(folder ${GORGON_SOURCES_DIR}/${root})
  set(${result} ${folder} PARENT_SCOPE)
  if(EXISTS ${folder})
    return()
  endif()
  file(LOCK ${folder}.lock GUARD FUNCTION)
  if(EXISTS ${folder})
    return()
  endif()
  message(STATUS "Fetching ${package} ${version}, once")
  set(scratch ${folder}.download)
  file(WRITE ${scratch}/requirements.txt "${package}==${version} --hash=sha256:${sha256}\n")
  execute_process(
    COMMAND python3 -m pip download --no-deps --no-binary ${package} --require-hashes -r requirements.txt
    WORKING_DIRECTORY ${scratch}
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "`python3 -m pip` could not fetch ${package} (${status}):\n${output}\n"
                        "Copy ${folder} from a machine that has it.")
  endif()
  list(TRANSFORM ARGN PREPEND ${root}/)
  file(ARCHIVE_EXTRACT INPUT ${scratch}/${root}.tar.gz DESTINATION ${scratch} PATTERNS ${ARGN})
  file(RENAME ${scratch}/${root} ${folder})
  file(REMOVE_RECURSE ${scratch})
endfunction()

# gorgon_unity_source(TARGET NAME OPTIMIZATION FILE...): compiles the files as one, which reads their headers once.
function(gorgon_unity_source target name optimization)
  list(TRANSFORM ARGN REPLACE ".+" "#include \"\\0\"\n")
  string(JOIN "" includes ${ARGN})
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
  file(CONFIGURE OUTPUT ${source} CONTENT "${includes}")
  target_sources(${target} PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "-w;${optimization}")
endfunction()
