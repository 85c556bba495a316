gorgon_library(bench LINKS gorgon_launch)
