#include "frontend/lora/module_pattern.h"

#include <boost/regex.hpp>
#include <stdexcept>

#include "graph/error.h"

namespace partita::lora {

// Unlike the standard library's, Boost's knows look-behind, and bounds its time and its stack.
ModuleTest MatchesRegex(const std::string& pattern, const std::string& source) {
  const boost::regex regex(pattern, boost::regex::perl | boost::regex::no_except);
  if (regex.status() != 0)
    throw InputError("{} holds {:.200?}, which is no regular expression that partita reads", source,
                     pattern);
  return [regex, source](const std::string& module) {
    try {
      return boost::regex_match(module, regex);
    } catch (const std::runtime_error&) {
      throw InputError("{} holds a regular expression that takes too long; list the modules",
                       source);
    }
  };
}

}  // namespace partita::lora
