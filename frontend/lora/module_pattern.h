#pragma once

#include <functional>
#include <string>

namespace partita::lora {

using ModuleTest = std::function<bool(const std::string& module)>;

// Python's re.fullmatch, as far as Perl's syntax is the same. `source` opens the message of the
// InputError for a pattern that is malformed, or that takes too long on a name.
ModuleTest MatchesRegex(const std::string& pattern, const std::string& source);

}  // namespace partita::lora
