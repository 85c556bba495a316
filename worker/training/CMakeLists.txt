gorgon_library(training LINKS gorgon_worker)
