gorgon_add_subfolders()
