find_package(GTest REQUIRED)

# Optimizing test bodies triples their compile time and speeds up nothing that matters.
set(test_optimization -O0)
gorgon_precompile(test_headers gmock/gmock.h gtest/gtest.h)
target_compile_options(test_headers PRIVATE ${test_optimization})
target_link_libraries(test_headers PRIVATE GTest::gmock)

gorgon_add_subfolders()
