gorgon_library(openai LINKS gorgon_coordinator)
