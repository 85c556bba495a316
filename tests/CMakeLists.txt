find_package(GTest REQUIRED)
gorgon_add_subfolders()
