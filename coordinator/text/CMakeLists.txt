find_package(PkgConfig REQUIRED)
pkg_check_modules(Pcre2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8)
pkg_check_modules(Utf8proc REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)
include(${PROJECT_SOURCE_DIR}/cmake/Minja.cmake)

gorgon_library(text LINKS gorgon_core)
target_link_libraries(gorgon_text PRIVATE PkgConfig::Pcre2 PkgConfig::Utf8proc)
target_compile_definitions(gorgon_text PRIVATE PCRE2_CODE_UNIT_WIDTH=8)
target_include_directories(gorgon_text SYSTEM PRIVATE ${GORGON_MINJA_DIR})
# Optimizing minja further doubles its compile time, and a chat renders in microseconds anyway.
set_source_files_properties(templates/jinja.cpp PROPERTIES COMPILE_OPTIONS -Og)
