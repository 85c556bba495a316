gorgon_library(batch LINKS gorgon_prompts)
