gorgon_test(comm LINKS gorgon_comm)
add_subdirectory(stand_in)
