option(GORGON_FUZZ "Link the libFuzzer targets; tests/fuzz/run.sh sets it" OFF)

# gorgon_fuzzer(NAME library...): NAME_fuzzer, from NAME_fuzzer.cpp. Other builds only compile it.
function(gorgon_fuzzer name)
  if(GORGON_FUZZ)
    add_executable(${name}_fuzzer ${name}_fuzzer.cpp)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name}_fuzzer OBJECT ${name}_fuzzer.cpp)
  endif()
  target_link_libraries(${name}_fuzzer PRIVATE ${ARGN})
endfunction()

gorgon_fuzzer(pickle gorgon_checkpoint)
gorgon_fuzzer(safetensors gorgon_checkpoint)
gorgon_fuzzer(tokenizer gorgon_text)
