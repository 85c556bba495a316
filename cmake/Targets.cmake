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

find_package(fmt REQUIRED GLOBAL)

# gorgon_precompile(TARGET [HEADER...]): parses the headers that most sources need once, for the targets that
# reuse TARGET. .ci/lint leaves them out, so a missing #include still shows.
function(gorgon_precompile target)
  set(headers algorithm array atomic chrono cmath condition_variable deque filesystem fstream functional future
              map memory mutex numeric optional random set span string thread unordered_map variant vector
              fmt/core.h ${ARGN})
  list(TRANSFORM headers REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
  file(CONFIGURE OUTPUT ${target}.cpp CONTENT "")
  add_library(${target} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${target}.cpp)
  target_link_libraries(${target} PRIVATE fmt::fmt)
  target_precompile_headers(${target} PRIVATE ${headers})
endfunction()

gorgon_precompile(common_headers)

# gorgon_library(NAME [LINKS target...]): the library gorgon_NAME, from this folder's sources.
function(gorgon_library name)
  cmake_parse_arguments(arg "" "" "LINKS" ${ARGN})
  gorgon_sources(sources)
  add_library(gorgon_${name} STATIC ${sources})
  target_include_directories(gorgon_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(gorgon_${name} PUBLIC ${arg_LINKS})
  target_precompile_headers(gorgon_${name} REUSE_FROM common_headers)
endfunction()

# gorgon_test(NAME [LINKS target...]): the GoogleTest program NAME_test, from this folder's sources.
function(gorgon_test name)
  cmake_parse_arguments(arg "" "" "LINKS" ${ARGN})
  gorgon_sources(sources)
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE ${arg_LINKS} GTest::gmock GTest::gtest_main)
  target_compile_options(${name}_test PRIVATE ${test_optimization})
  target_precompile_headers(${name}_test REUSE_FROM test_headers)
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
