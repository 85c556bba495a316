# xgrammar, as the target `xgrammar`. Its own CMake files insist on Python bindings and link-time optimization.
include(${CMAKE_CURRENT_LIST_DIR}/SourceArchive.cmake)

gorgon_source_archive(xgrammar_dir xgrammar 0.2.8 8305646fd2b319d6c3003f51a1665e54cbbe9cba1fb636bc41d0b46434ccbb80
                      cpp include 3rdparty/picojson 3rdparty/dlpack/include 3rdparty/dlpack/LICENSE LICENSE NOTICE)

add_library(xgrammar STATIC)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17)
target_include_directories(xgrammar SYSTEM PUBLIC ${xgrammar_dir}/include ${xgrammar_dir}/3rdparty/dlpack/include
                           ${xgrammar_dir}/cpp)
target_include_directories(xgrammar SYSTEM PRIVATE ${xgrammar_dir}/3rdparty/picojson ${PROJECT_SOURCE_DIR})
target_compile_definitions(xgrammar PUBLIC XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_LOG_CUSTOMIZE=1)

# Only the code that visits every token is worth optimizing.
set(hook coordinator/text/grammar/xgrammar_hook.h)
gorgon_unity_source(xgrammar xgrammar_matching -O2 ${hook} earley_parser.cc grammar_matcher.cc grammar_compiler.cc)
gorgon_unity_source(xgrammar xgrammar_automata -Og ${hook} fsm.cc fsm_builder.cc grammar_functor.cc grammar_builder.cc
                    suffix_automata.cc compiled_grammar.cc tokenizer_info.cc)
# This one clashes with a name of the next.
gorgon_unity_source(xgrammar xgrammar_minimax -O0 ${hook} converter_ext/minimax_m3.cc)
gorgon_unity_source(xgrammar xgrammar_reading -O0 ${hook} grammar.cc grammar_parser.cc grammar_printer.cc
                    regex_converter.cc json_schema_converter.cc structural_tag.cc lark_converter.cc testing.cc config.cc
                    support/recursion_guard.cc converter_ext/qwen.cc converter_ext/glm.cc converter_ext/minimax.cc
                    converter_ext/deepseek.cc converter_ext/kimi_k3.cc
                    converter_ext/cohere.cc)

install(FILES ${xgrammar_dir}/LICENSE ${xgrammar_dir}/NOTICE DESTINATION share/doc/gorgon/licenses/xgrammar)
install(FILES ${xgrammar_dir}/3rdparty/dlpack/LICENSE DESTINATION share/doc/gorgon/licenses/dlpack)
install(FILES ${xgrammar_dir}/3rdparty/picojson/picojson.h DESTINATION share/doc/gorgon/licenses/picojson)
