gorgon_library(cli LINKS gorgon_batch gorgon_bench gorgon_check gorgon_eval gorgon_train gorgon_rpc gorgon_http)
target_compile_definitions(gorgon_cli PRIVATE GORGON_VERSION="${PROJECT_VERSION}")
add_subdirectory(main)
