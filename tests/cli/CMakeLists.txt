gorgon_test(cli LINKS gorgon_cli)
