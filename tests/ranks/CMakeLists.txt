gorgon_test(ranks LINKS gorgon_comm)
add_subdirectory(stand_in)
