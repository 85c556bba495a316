gorgon_library(model LINKS gorgon_checkpoint gorgon_comm)
