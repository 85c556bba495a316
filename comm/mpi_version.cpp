#include "comm/mpi_version.h"

#include <mpi.h>

#include <array>
#include <cstring>

namespace gorgon {

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return {text.data(), std::strcspn(text.data(), ",\n")};
}

}  // namespace gorgon
