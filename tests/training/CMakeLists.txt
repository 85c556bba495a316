gorgon_test(training LINKS gorgon_training)
