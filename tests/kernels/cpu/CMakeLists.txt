gorgon_test(cpu LINKS gorgon_cpu hwy::hwy)
