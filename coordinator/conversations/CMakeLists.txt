gorgon_library(conversations LINKS gorgon_jobs)
