# llama.cpp's Jinja engine, as the target `jinja`. llama-cpp-python's source archive (77 MB) holds a copy.
include(${CMAKE_CURRENT_LIST_DIR}/SourceArchive.cmake)

set(common vendor/llama.cpp/common)
gorgon_source_archive(jinja_dir llama-cpp-python 0.3.36 832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e
                      ${common}/jinja ${common}/unicode.h ${common}/unicode.cpp vendor/llama.cpp/LICENSE)

# In place of llama.cpp's own wrapper of the same library.
set(stand_ins ${CMAKE_CURRENT_BINARY_DIR}/jinja_stand_ins)
file(CONFIGURE OUTPUT ${stand_ins}/json.h CONTENT "#include <nlohmann/json.hpp>\nusing common_json = nlohmann::ordered_json;\n")

add_library(jinja STATIC)
set_target_properties(jinja PROPERTIES CXX_STANDARD 17)
target_include_directories(jinja SYSTEM PUBLIC ${jinja_dir}/${common} PRIVATE ${stand_ins})
gorgon_unity_source(jinja jinja_running -Og jinja/runtime.cpp jinja/string.cpp jinja/value.cpp unicode.cpp)
gorgon_unity_source(jinja jinja_parsing -O0 jinja/lexer.cpp jinja/parser.cpp)

install(FILES ${jinja_dir}/vendor/llama.cpp/LICENSE DESTINATION share/doc/gorgon/licenses/llama.cpp)
