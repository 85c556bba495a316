#pragma once

#include <string>

namespace gorgon {

// Such as "Open MPI v4.1.4". It needs no launcher.
std::string mpi_version();

}  // namespace gorgon
