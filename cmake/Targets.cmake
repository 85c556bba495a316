# The sources in this folder, and in those below it that have no CMakeLists.txt of their own.
function(gorgon_sources result)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp *.cu)
  file(GLOB lists RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
  foreach(list ${lists})
    get_filename_component(subfolder ${list} DIRECTORY)
    list(FILTER sources EXCLUDE REGEX "^${subfolder}/")
  endforeach()
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# gorgon_library(NAME [LINKS target...]): the library gorgon_NAME, from this folder's sources.
function(gorgon_library name)
  cmake_parse_arguments(arg "" "" "LINKS" ${ARGN})
  gorgon_sources(sources)
  add_library(gorgon_${name} STATIC ${sources})
  target_include_directories(gorgon_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(gorgon_${name} PUBLIC ${arg_LINKS})
endfunction()

# gorgon_test(NAME [LINKS target...]): the GoogleTest program NAME_test, from this folder's sources.
function(gorgon_test name)
  cmake_parse_arguments(arg "" "" "LINKS" ${ARGN})
  gorgon_sources(sources)
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE ${arg_LINKS} GTest::gmock GTest::gtest_main)
  # Optimizing test bodies triples their compile time and speeds up nothing that matters.
  target_compile_options(${name}_test PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()

# Adds each subfolder that has a CMakeLists.txt.
macro(gorgon_add_subfolders)
  file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
  foreach(list ${lists})
    get_filename_component(subfolder ${list} DIRECTORY)
    add_subdirectory(${subfolder})
  endforeach()
endmacro()
