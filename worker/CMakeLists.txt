gorgon_library(worker LINKS gorgon_model gorgon_drafters)
gorgon_add_subfolders()
