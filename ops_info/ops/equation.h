#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace partita {

// An einsum's letters, one for each dimension.
struct Equation {
  std::vector<std::string> inputs;
  std::string output;
};

// Reads text such as "bmk,kn->bmn"; spaces do not count. Throws InputError unless the output's
// letters are distinct and each is in some input.
Equation ParseEquation(std::string_view text);

inline bool HasLetter(std::string_view letters, char letter) {
  return letters.find(letter) != std::string_view::npos;
}

}  // namespace partita
