gorgon_library(eval LINKS gorgon_prompts)
