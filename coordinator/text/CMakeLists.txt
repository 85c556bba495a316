gorgon_library(text LINKS gorgon_core)
