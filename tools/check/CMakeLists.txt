gorgon_library(check LINKS gorgon_bench)
target_compile_definitions(gorgon_check PRIVATE GORGON_VERSION="${PROJECT_VERSION}")
