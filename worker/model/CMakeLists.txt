gorgon_library(model LINKS gorgon_comm)
