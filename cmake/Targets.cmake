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

# Replaces the sources by one for each folder, which includes them. Reading their headers and instantiating their
# templates once nearly halves the build. Those that match `unhurried` are joined apart, and optimized less.
function(gorgon_join_folders result unhurried)
  foreach(source ${${result}})
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/${source})
    get_filename_component(folder ${path} DIRECTORY)
    string(MAKE_C_IDENTIFIER ${folder} group)
    if(unhurried AND source MATCHES "${unhurried}")
      string(APPEND group _unhurried)
      set(options_${group} -Og)
    endif()
    list(APPEND groups ${group})
    string(APPEND includes_${group} "#include \"${path}\"\n")
  endforeach()
  list(REMOVE_DUPLICATES groups)
  foreach(group ${groups})
    set(file ${CMAKE_CURRENT_BINARY_DIR}/${group}.joined.cpp)
    file(CONFIGURE OUTPUT ${file} CONTENT "${includes_${group}}")
    # GCC takes an included source for a header, whose classes should not hold its private types.
    list(APPEND options_${group} $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
    set_source_files_properties(${file} PROPERTIES COMPILE_OPTIONS "${options_${group}}")
    list(APPEND joined ${file})
  endforeach()
  set(${result} ${joined} PARENT_SCOPE)
endfunction()

# gorgon_library(NAME [APART] [UNHURRIED regex] [SOURCES file...] [LINKS target...]): the library gorgon_NAME, from
# this folder's sources and those given. APART compiles each by itself.
function(gorgon_library name)
  cmake_parse_arguments(arg "APART" "UNHURRIED" "SOURCES;LINKS" ${ARGN})
  gorgon_sources(sources)
  list(APPEND sources ${arg_SOURCES})
  if(NOT arg_APART)
    gorgon_join_folders(sources "${arg_UNHURRIED}")
  endif()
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
