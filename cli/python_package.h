#pragma once

// What needs transformers or the hub is done by the Python package, in the Python that
// PARTITA_PYTHON names, or else in the python3 on PATH.

#include <optional>
#include <string>
#include <vector>

namespace partita {

inline constexpr const char* kWhereThePackageIs =
    "pip installs it, and PARTITA_PYTHON can name the Python that has it";

// Runs `python -m partita`, and returns its exit status. Throws InputError without the package.
int RunPythonCommand(const std::vector<std::string>& arguments);

// The answer to a request of python/partita/_for_program.py, or nothing without the package. Throws
// InputError if it refuses.
std::optional<std::string> AskPython(const std::vector<std::string>& request);

}  // namespace partita
