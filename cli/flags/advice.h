#pragma once

#include <string>
#include <vector>

// What to tell a user who has typed a word that the program does not know.
namespace gorgon {

// The name that `word` is most likely a slip for. Empty if none is near.
std::string nearest_name(const std::string& word, const std::vector<std::string>& names);

// What to do instead of `argument`, given the command's flags without their dashes. May be empty.
std::string advice_on(const std::string& argument, const std::vector<std::string>& flags);

}  // namespace gorgon
