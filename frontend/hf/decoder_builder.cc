#include "frontend/hf/decoder_builder.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "frontend/hf/folder_weights.h"
#include "frontend/hf/token_shape.h"
#include "frontend/stable_hash.h"

namespace partita::hf {
namespace {

constexpr double kMaxScores = 0x1p56;

}  // namespace

Activation ActivationOf(const Config& config, const char* key, std::string_view fallback) {
  const std::string name = config.Text(key, fallback);
  if (name == "gelu" || name == "gelu_python") return [](Value x) { return Unary("Gelu", x); };
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_accurate" ||
      name == "gelu_pytorch_tanh" || name == "gelu_python_tanh") {
    return [](Value x) { return Unary("GeluTanh", x); };
  }
  if (name == "quick_gelu") return [](Value x) { return x * Unary("Sigmoid", x * 1.702); };
  if (name == "silu" || name == "swish") return [](Value x) { return Unary("Silu", x); };
  if (name == "relu") return [](Value x) { return Unary("Relu", x); };
  if (name == "relu2") return [](Value x) { return x * Unary("Relu", x); };
  if (name == "mish") return [](Value x) { return x * Unary("Tanh", Unary("Softplus", x)); };
  if (name == "sigmoid") return [](Value x) { return Unary("Sigmoid", x); };
  if (name == "tanh") return [](Value x) { return Unary("Tanh", x); };
  if (name == "linear") return [](Value x) { return x; };
  config.RefuseAsLacking(key);
}

DecoderBuilder::Module::Module(DecoderBuilder& builder, std::string_view name)
    : builder_(builder), outer_(builder.module_) {
  builder.Enter(fmt::format("{}{}{}", outer_, outer_.empty() ? "" : ".", name));
}

DecoderBuilder::DecoderBuilder(const Config& config, const ModelOptions& options,
                               const TensorNames& names)
    : config_(config), options_(options), names_(names) {
  if (options.dropout && !(*options.dropout >= 0 && *options.dropout < 1)) {
    throw InputError("`dropout` is {}; it must be at least 0 and below 1", *options.dropout);
  }
}

Value DecoderBuilder::InputIds(int64_t positions) {
  const Shape shape = TokenShape(config_.path(), options_, std::min(positions, kMaxAssumedSequence),
                                 model_.warnings);
  sequence_ = shape[1];
  const Value ids = graph_.Input(kTokensInput, DType::kInt64, shape);
  if (has_documents()) {
    positions_ = graph_.Input(kPositionsInput, DType::kInt64, shape);
    document_starts_ = graph_.Input(kDocumentStartsInput, DType::kInt64, shape);
  }
  return ids;
}

Value DecoderBuilder::Positions() {
  if (!positions_) positions_ = Constant(Array::FromInts({1, sequence_}, Ascending(sequence_)));
  return positions_;
}

Value DecoderBuilder::Rotate(Value heads, Value frequencies, double amplitude) {
  // Stored plans and pins know the node by this name.
  const Node node{module_ + "/Rotary", "RotaryAt", {{"amplitude", amplitude}}};
  return graph_.ApplyLike(node, {heads, Positions(), frequencies})[0];
}

Value DecoderBuilder::Parameter(std::string_view name, Shape shape, Initialization start) {
  const std::string bare_name = fmt::format("{}.{}", module_, name);
  model_.aliases[names_.prefix + bare_name] = {names_.other_prefix + bare_name};
  return AddParameter(names_.prefix + bare_name, std::move(shape), start);
}

Value DecoderBuilder::RoutingBias(std::string_view name, int64_t experts) {
  const Value bias = Parameter(name, {experts}, {});
  graph_.graph().tensors[bias.id()].trainable = model_.stored.back().trained = false;
  model_.stored.back().reason = "a routing bias, which no gradient reaches";
  forms_.never_half.insert(bias.tensor().name);
  return bias;
}

void DecoderBuilder::StoreAs(Value parameter, const std::vector<StoredForm>& forms) {
  std::vector<std::string> modules = {names_.prefix + module_};
  if (AsInMemory(modules[0]) != modules[0]) modules.push_back(AsInMemory(modules[0]));
  StoredForms::Parameter& stored = forms_.parameters[parameter.tensor().name];
  stored.shape = parameter.shape();
  for (const std::string& module : modules) {
    for (const StoredForm& form : forms)
      stored.forms.emplace_back(form).name = fmt::format("{}.{}", module, form.name);
  }
}

void DecoderBuilder::NoteRouter(Value weight) {
  const std::string module = names_.prefix + module_;
  model_.linear_layers[weight.tensor().name] = {AsInMemory(module),
                                                /*is_adapted_by_default=*/false};
  if (AsInMemory(module) != module) StoreAs(weight, {{.name = "weight", .dims = {{0}, {1}}}});
}

Value DecoderBuilder::CausalAttention(Value query, Value key, Value value,
                                      AttentionOptions attention) {
  const Shape shape = query.shape();
  if (static_cast<double>(shape[0] * shape[1]) * shape[1] * shape[2] > kMaxScores) {
    throw InputError("{}: attention over {} is past the limit of 2^56 scores; lower `seq`",
                     config_.path(), ToString(shape));
  }
  attention.causal = true;
  attention.dropout = dropouts_.RateFor(attention.dropout);
  attention.dropout_stream = dropouts_.NextStream();
  attention.document_starts = document_starts_;
  const Value heads = options_.fuse_attention ? Attention(query, key, value, attention)
                                              : UnfusedAttention(query, key, value, attention);
  return Reshape(heads, {shape[0], shape[1], shape[2] * value.dim(3)});
}

void DecoderBuilder::Head(Value x, Value table, bool tied, Initialization start,
                          std::optional<double> cap) {
  const Module module(*this, "lm_head");
  const std::string name = table.tensor().name;
  using Names = std::vector<std::string>;
  const Names head_names =
      names_.other_head ? Names{kHeadWeight, *names_.other_head} : Names{kHeadWeight};
  if (options_.has_own_head) {
    tied = tied && !*options_.has_own_head;
  } else if (tied && StoresApart(config_.path(), options_.weights, {name, model_.aliases[name][0]},
                                 head_names)) {
    Warn(
        "the head is to be tied, but the weights hold one that differs from the embedding; as in "
        "transformers, both are kept. Set \"tie_word_embeddings\" to false");
    tied = false;
  }
  // Of two tied names, a file may keep either.
  if (tied) std::ranges::copy(head_names, std::back_inserter(model_.aliases[name]));
  if (!tied && names_.other_head) model_.aliases[kHeadWeight] = {*names_.other_head};
  const Value weight = tied ? table : AddParameter(kHeadWeight, table.shape(), start);
  const Value logits = Einsum("bse,ve->bsv", {x, weight});
  graph_.Output(cap ? Unary("Tanh", logits / *cap) * *cap : logits);
}

void DecoderBuilder::Warn(std::string_view warning) {
  model_.warnings.push_back(fmt::format("{}: {}", config_.path(), warning));
}

Model DecoderBuilder::Finish() && {
  model_.graph = std::move(graph_).Finish();
  if (!forms_.parameters.empty())
    model_.stored_forms = std::make_shared<const StoredForms>(std::move(forms_));
  model_.output_names = {"logits"};
  model_.reach = AttentionReach::kCausal;
  model_.fingerprint = fmt::format("{:016x}", StableHash(identity_));
  return std::move(model_);
}

void DecoderBuilder::Enter(const std::string& module) {
  module_ = module;
  scope_.emplace(graph_, module_);
}

std::string DecoderBuilder::AsInMemory(std::string name) const {
  const size_t place = name.find(names_.routed_mlp);
  if (place != std::string::npos) name.replace(place, names_.routed_mlp.size(), "mlp");
  return name;
}

Value DecoderBuilder::AddParameter(const std::string& name, Shape shape, Initialization start) {
  Identify(name + ToString(shape));
  model_.stored.push_back({name, shape, true, "a parameter of the architecture"});
  model_.initializations[name] = start;
  return graph_.Parameter(name, std::move(shape));
}

}  // namespace partita::hf
