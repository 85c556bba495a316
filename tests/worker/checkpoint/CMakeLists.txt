gorgon_test(checkpoint LINKS gorgon_drafters gorgon_cpu)
