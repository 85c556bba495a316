gorgon_library(coordinator LINKS gorgon_core gorgon_text)
gorgon_add_subfolders()
