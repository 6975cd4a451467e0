#pragma once

// The file that `python -m partita convert` writes. docs/formats.md describes it.

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "frontend/model.h"
#include "frontend/onnx/onnx_model.h"
#include "frontend/stored_forms.h"

namespace partita::converted {

inline constexpr const char* kVersion = "1";

struct ParameterNote {
  std::string name;  // As transformers has it in memory.
  Shape shape;
  DType dtype = DType::kFloat32;  // A stored table may hold integers.
  bool trained = true;
  bool never_half = false;
  bool adapted = true;  // If not, PEFT could not load an adapter for it.
  std::string module;
  std::vector<std::string> tied;
  std::vector<StoredForm> forms;
  // How it starts without weights. It may have neither.
  std::optional<Initialization> start;
  std::optional<Array> first_values;
};

struct GraphFile {
  frontend::OnnxModel onnx;
  std::vector<ParameterNote> parameters;  // In the order of the graph's inputs.
  std::string prefix;                     // Files may leave it out of the names.
  std::string document_leak;  // Why rows may not be packed or padded. Empty if they may.
  // In longer rows, documents would not train as they do alone.
  int64_t most_packed_sequence = std::numeric_limits<int64_t>::max();
  bool is_causal = true;
  int64_t least_sequence = 1;
  int64_t most_sequence = std::numeric_limits<int64_t>::max();
  double balance_loss = 0;
  std::set<std::string> float32_nodes;  // The model's code computes them so under any precision.
  std::vector<std::string> warnings;
  std::vector<std::string> code_files;
  std::string identity;  // The config's settings and the model's own code.
};

// Throws NeedsConversion unless the file is whole, of this version, and made from the folder as it
// is now and for the job's sequence.
GraphFile ReadGraphFile(const std::string& path, const std::string& config_path,
                        std::optional<int64_t> sequence);

}  // namespace partita::converted
