gorgon_library(drafters LINKS gorgon_model)
