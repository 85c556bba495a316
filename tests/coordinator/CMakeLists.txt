gorgon_test(coordinator LINKS gorgon_coordinator)
gorgon_add_subfolders()
