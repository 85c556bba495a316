gorgon_library(coordinator LINKS gorgon_core)
gorgon_add_subfolders()
