#include "frontend/onnx/text_syntax.h"

#include <onnx/defs/parser.h>

#include <algorithm>
#include <exception>
#include <string_view>

#include "graph/error.h"
#include "io/file.h"

namespace partita::frontend {
namespace {

constexpr int64_t kMaxBytes = 64 << 20;
constexpr int kMaxNesting = 100;

// ONNX's parser recurses into subgraphs and types with no limit of its own.
void RequireShallow(std::string_view text, const std::string& path) {
  int depth = 0;
  char skip_until = 0;  // Within a string or a comment.
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (skip_until != 0) {
      if (c == '\\' && skip_until == '"') ++i;
      if (c == skip_until) skip_until = 0;
    } else if (c == '"' || c == '#') {
      skip_until = c == '#' ? '\n' : '"';
    } else if (c == ')' || c == '}') {
      --depth;
    } else if ((c == '(' || c == '{') && ++depth > kMaxNesting) {
      throw InputError("{}: brackets nest past the limit of {}", path, kMaxNesting);
    }
  }
}

}  // namespace

onnx::ModelProto ReadTextSyntax(const std::string& path) {
  const std::string text = ReadTextFile(path, kMaxBytes);
  RequireShallow(text, path);
  onnx::ModelProto model;
  std::string reason;
  try {
    const auto status = onnx::OnnxParser::Parse(model, text.c_str());
    if (status.IsOK()) return model;
    reason = status.ErrorMessage();
  } catch (const std::exception& error) {  // As for a number out of range.
    reason = error.what();
  }
  std::ranges::replace(reason, '\n', ' ');
  throw InputError("{}: is not valid in ONNX's text syntax: {:.400}", path, reason);
}

}  // namespace partita::frontend
