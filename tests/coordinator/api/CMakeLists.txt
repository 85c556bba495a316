gorgon_test(api LINKS gorgon_http gorgon_rpc gorgon_proto)
