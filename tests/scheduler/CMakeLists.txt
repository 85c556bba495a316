gorgon_test(scheduler LINKS gorgon_coordinator)
