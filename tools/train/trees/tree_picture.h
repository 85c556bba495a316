#pragma once

#include <string>

#include "core/tree.h"

namespace gorgon {

// An SVG of the tree, growing to the right. A node shows its rank, and is darker the likelier it is.
// `caption` must need no XML escapes.
std::string draw_tree(const MedusaTree& tree, const std::string& caption);

}  // namespace gorgon
