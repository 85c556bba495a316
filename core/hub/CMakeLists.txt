gorgon_library(hub LINKS gorgon_core)
