gorgon_test(bench LINKS gorgon_bench)
