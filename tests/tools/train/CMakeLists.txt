gorgon_test(train LINKS gorgon_train)
