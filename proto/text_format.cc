#include "proto/text_format.h"

#include <fmt/format.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <sstream>
#include <vector>

namespace partita {
namespace {

namespace pb = google::protobuf;

struct FirstError : pb::io::ErrorCollector {
  void RecordError(int line, pb::io::ColumnNumber column, absl::string_view message) override {
    if (text.empty()) text = fmt::format("line {}, column {}: {}", line + 1, column + 1, message);
  }

  std::string text;
};

std::string Parse(const std::string& text, bool allow_unknown, pb::Message& message) {
  constexpr int kDeepest = 16;
  FirstError error;
  pb::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.AllowUnknownField(allow_unknown);
  parser.SetRecursionLimit(kDeepest);
  if (parser.ParseFromString(text, &message)) return "";
  return error.text.empty() ? "it is not protobuf text" : error.text;
}

uint32_t VersionOf(const pb::Message& message) {
  return message.GetReflection()->GetUInt32(message,
                                            message.GetDescriptor()->FindFieldByName("version"));
}

}  // namespace

std::string ParseStored(const std::string& text, uint32_t newest, pb::Message& message) {
  const std::string error = Parse(text, /*allow_unknown=*/false, message);
  // A newer file is to be refused for its version, not for a field that came with it.
  if (!error.empty()) Parse(text, /*allow_unknown=*/true, message);
  if (VersionOf(message) > newest) {
    return fmt::format("it has format version {}, but this partita reads up to {}: upgrade partita",
                       VersionOf(message), newest);
  }
  if (error.empty() && VersionOf(message) == 0) {
    return fmt::format("it has no version: begin it with the line 'version: {}'", newest);
  }
  return error;
}

std::string PrintStored(const pb::Message& message) {
  pb::TextFormat::Printer printer;
  printer.SetUseShortRepeatedPrimitives(true);
  printer.SetUseUtf8StringEscaping(true);
  std::string tall;
  (void)printer.PrintToString(message, &tall);  // Only a failing stream can fail it.

  std::vector<std::string> lines;
  size_t open = std::string::npos;  // The last line to open a message, until that closes.
  std::istringstream stream(tall);
  for (std::string line; std::getline(stream, line);) {
    lines.push_back(line);
    if (line.ends_with('{')) open = lines.size() - 1;
    if (!line.ends_with('}') || open == std::string::npos) continue;
    for (size_t i = open + 1; i < lines.size(); ++i) {
      lines[open] += " " + lines[i].substr(lines[i].find_first_not_of(' '));
    }
    lines.resize(open + 1);
    open = std::string::npos;
  }
  std::string text;
  for (const std::string& line : lines) text += line + "\n";
  return text;
}

}  // namespace partita
