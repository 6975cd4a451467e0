// Rewrites the generated parts of the pages on operators.

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "graph/error.h"
#include "ops_info/ops/manual/pages.h"

int main() try {
  // `bazel run` starts a program in a folder of its own.
  if (const char* root = std::getenv("BUILD_WORKSPACE_DIRECTORY"))
    std::filesystem::current_path(root);
  for (const auto& [path, stored, fresh] : partita::OperatorPages()) {
    if (fresh == stored) continue;
    if (!(std::ofstream(path) << fresh).flush()) throw partita::InputError("cannot write {}", path);
    std::cout << "updated " << path << '\n';
  }
  return 0;
} catch (const partita::InputError& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
