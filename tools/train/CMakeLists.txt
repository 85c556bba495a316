gorgon_library(train LINKS gorgon_bench gorgon_prompts)
