gorgon_test(comm LINKS gorgon_comm)
gorgon_add_subfolders()
