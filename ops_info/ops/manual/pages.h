#pragma once

#include <string>
#include <vector>

namespace partita {

// A page of the manual, part of which is generated.
struct ManualPage {
  std::string path;
  std::string stored;
  std::string fresh;
};

// The pages on operators. The working directory must be the repository's root.
std::vector<ManualPage> OperatorPages();

}  // namespace partita
