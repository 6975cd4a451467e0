#pragma once

#include <google/protobuf/message.h>

#include <cstdint>
#include <string>

namespace partita {

// Reads one of partita's stored formats, whose field `version` must lie in [1, newest]. Returns
// what is wrong with the text, with its line, or nothing.
[[nodiscard]] std::string ParseStored(const std::string& text, uint32_t newest,
                                      google::protobuf::Message& message);

// Protobuf's text format, with each innermost message on one line.
std::string PrintStored(const google::protobuf::Message& message);

}  // namespace partita
