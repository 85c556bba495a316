gorgon_test(serving LINKS gorgon_rpc gorgon_proto gorgon_jobs)
