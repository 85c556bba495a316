gorgon_test(core LINKS gorgon_core)
