#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "graph/shard.h"

namespace partita {

// A decoder's head, where it is not tied to the embedding.
inline constexpr const char* kHeadWeight = "lm_head.weight";

// The inputs that a decoder gains for rows of several documents, both int64 [batch, sequence]. The
// data need not hold them as such: they are worked out from its positions and its mask.
inline constexpr const char* kPositionsInput = "position_ids";
inline constexpr const char* kDocumentStartsInput = "document_starts";

// Low-rank adapters, which train in place of the model's own weights. There are none without a rank
// or a folder.
struct LoraOptions {
  std::optional<int64_t> rank;
  std::optional<double> alpha;  // The scale is alpha / rank. By default 8, as in PEFT.
  std::optional<double> dropout;
  std::vector<std::string> targets;  // Globs of layers. By default all but the head.
  bool rank_stabilized = false;      // The scale is alpha / sqrt(rank).
  std::string folder;                // A PEFT adapter to start from, with its settings.
};

// What the user's job settles about a model before its graph can be built.
struct ModelOptions {
  std::optional<int64_t> batch;
  std::optional<int64_t> sequence;      // The symbolic second dimension of the inputs.
  std::map<std::string, int64_t> dims;  // Other symbolic dimensions, by name.
  // The shapes of the data's tensors, rows first. They settle dimensions that are still open.
  std::map<std::string, Shape> data_shapes;
  bool documents = false;  // Rows may hold several documents, or padding.
  // For reports: a dimension that is still open takes a small value, with a warning.
  bool assume_open_dims = false;

  bool training = true;  // If not, dropout is off and BatchNorm uses its running statistics.
  std::optional<double> dropout;
  bool fuse_attention = true;
  std::vector<std::string> freeze;  // Globs; one that matches nothing is an error.
  std::vector<std::string> unfreeze;
  // What will be loaded in place of the model's own weights, if anything: see RunOptions::weights.
  // It decides whether a head that the config ties is stored apart.
  std::string weights;
  std::optional<bool> has_own_head;  // Says so in their place, as a checkpoint does.
  // An ONNX file's tensors train as they are stored: folded ones too, and copies apart.
  bool as_exported = false;
  LoraOptions lora;  // The job applies these to the model that it has loaded.
  // For a Hugging Face folder: a converted graph that lies elsewhere, to use whatever the family.
  std::string converted_graph;
};

// Gives one shard of a parameter, in any float type, holding no more than that shard in memory.
// Throws InputError, naming the file and the tensor.
using WeightReader = std::function<Array(const std::string& name, const Shard& shard)>;

// The distribution that a parameter starts from when there are no weights.
struct Initialization {
  double mean = 0;
  double deviation = 0;
  std::optional<int64_t> zero_row;  // Of a table: the padding token's.
  bool is_uniform = false;          // If not, it is normal.
};

// A float tensor that the model stores.
struct StoredTensorNote {
  std::string name;
  Shape shape;
  bool trained = false;
  std::string reason;
};

// A tensor of the file that is another parameter again, in another layout.
struct TiedCopy {
  std::string original;
  bool transposed = false;  // If not, it has the same elements in the same order.
};

// Which tokens a token attends to, as far as the graph shows.
enum class AttentionReach : uint8_t { kUnknown, kCausal, kBidirectional };

// What a frontend knows of a linear layer that neither the graph nor its weight's name shows.
struct LinearLayerNote {
  std::string module;  // As PyTorch names it.
  // Not so for a head, a router or a routed expert.
  bool is_adapted_by_default = true;
};

struct Adapters;     // See frontend/lora/adapters.h.
struct StoredForms;  // See frontend/stored_forms.h.

struct Model {
  std::string path;  // As the user gave it.
  // Inputs have their rows first, floats are float32, and constants are folded.
  Graph graph;
  // The same for every batch size and set of weight values; different for another architecture.
  std::string fingerprint;
  std::vector<StoredTensorNote> stored;
  std::vector<std::string> warnings;
  std::map<std::string, Initialization> initializations;  // For each parameter of the graph.
  // Other names under which a file of weights may hold a parameter, best first.
  std::map<std::string, std::vector<std::string>> aliases;
  // Null unless files hold some parameters in another form, such as a tensor for each expert.
  std::shared_ptr<const StoredForms> stored_forms;
  // Reads values, and reports bad files, only when called. Empty if the model is meant to start
  // from `initializations`.
  WeightReader weights;
  std::vector<std::string> output_names;  // An output without one goes by its tensor's.
  AttentionReach reach = AttentionReach::kUnknown;
  double balance_loss = 0;  // The weight that the model itself gives its routers' balancing loss.
  std::map<std::string, TiedCopy> copies;  // By the copy's name.
  // Each says where an exporter replaced parameters by results, which would train in their place.
  std::vector<std::string> folds;
  std::map<std::string, LinearLayerNote> linear_layers;  // By the weight's name.
  // Null without LoRA. Their parameters are in the graph, but `weights` does not read them.
  std::shared_ptr<const Adapters> adapters;
  // The file that a converted folder's graph was read from. Empty for any other model.
  std::string converted_graph;
  // Of small parameters whose start follows no distribution, in place of an initialization.
  std::map<std::string, Array> first_values;
  // Why it cannot keep the documents of a row apart, and so does not take them. Empty if it can.
  std::string document_leak;

  const std::string& OutputName(size_t output) const {
    return output < output_names.size() ? output_names[output]
                                        : graph.tensors[graph.outputs[output]].name;
  }
};

}  // namespace partita
