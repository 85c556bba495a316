gorgon_test(api LINKS gorgon_rpc gorgon_proto)
