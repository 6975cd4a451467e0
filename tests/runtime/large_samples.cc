#include "tests/runtime/large_samples.h"

#include <cmath>
#include <utility>

#include "ops_info/fused/formula.h"
#include "ops_info/ops/optimizer_math.h"

namespace partita {
namespace {

using Samples = std::vector<NamedSample>;

Sample::Input Floats(Shape shape, double low = -1, double high = 1) {
  return {{DType::kFloat32, std::move(shape)}, low, high};
}
Sample::Input Doubles(Shape shape) { return {{DType::kFloat64, std::move(shape)}, 0.2, 0.9}; }
Sample::Input Ints(Shape shape, double low, double high) {
  return {{DType::kInt64, std::move(shape)}, low, high};
}
Sample::Input Bools(Shape shape) { return {{DType::kBool, std::move(shape)}, 0, 1}; }
Sample::Input Key() { return Ints({3}, 0, 1e12); }

void Add(Samples& samples, std::string op, std::vector<Sample::Input> inputs,
         Attributes attributes = {}) {
  samples.push_back({std::move(op), {std::move(inputs), std::move(attributes)}});
}

void AddElementwise(Samples& s) {
  Add(s, "Gelu", {Floats({50021}, -6, 6)});
  Add(s, "Add", {Floats({97, 531}), Floats({531})});
  Add(s, "Mul", {Floats({5, 1, 1031}), Floats({11, 1})});
  Add(s, "Pow", {Floats({3, 37}, -2, 2), Floats({}, 3, 3)});
  Add(s, "Sub", {Ints({23, 1, 3}, -9, 9), Ints({530, 1}, -9, 9)});
  Add(s, "Add", {Doubles({23, 1100}), Doubles({23, 1})});
  Add(s, "Less", {Floats({23, 1100}), Floats({23, 1})});
  Add(s, "Where", {Bools({1100}), Floats({23, 1100}), Floats({})});
  Add(s, "Cast", {Floats({50021}, -99, 99)}, {{"to", static_cast<int>(DType::kInt64)}});
  Add(s, "AddInto", {Floats({50021}), Floats({50021})});
  Add(s, "AddInto", {Doubles({20011}), Floats({20011})});
  Add(s, "Dropout", {Floats({3, 5, 1099}), Key()}, {{"rate", 0.3}, {"stream", 7}});
  Add(s, "Dropout", {Floats({4001, 3}), Key()}, {{"rate", 0.5}, {"stream", 1}});
  for (const int adjoint : {0, 1}) {
    Add(s, "Rotary", {Floats({2, 41, 3, 76}), Floats({1, 41, 1, 76}), Floats({2, 41, 1, 76})},
        {{"adjoint", adjoint}});
    Add(s, "RotaryAt", {Floats({2, 41, 11, 80}), Ints({2, 41}, 0, 2e5), Floats({40}, 0, 1)},
        {{"adjoint", adjoint}, {"amplitude", 1.0}});
  }
  const Sample::Input flat = Floats({20011}, 0.1, 1);
  Add(s, "AddSquares", {Doubles({1}), Floats({70001})});
  Add(s, "SgdUpdate", {flat, flat, flat, Doubles({kSettingCount}), Doubles({kTotalCount})},
      {{"has_velocity", 1}});
  Add(s, "AdamWUpdate", {flat, flat, flat, flat, Doubles({kSettingCount}), Doubles({kTotalCount})},
      {{"decay", 1}});
}

void AddReductions(Samples& s) {
  const std::vector<std::pair<Shape, Shape>> cases = {
      {{70001}, {0}},    {{67, 1031}, {0}},      {{401, 131}, {1}},
      {{23003, 3}, {0}}, {{37, 2, 911}, {0, 2}}, {{7, 9, 11, 67}, {0, 2}}};
  for (const auto& [shape, axes] : cases) {
    Add(s, "ReduceSum", {Floats(shape, -0.5, 1)}, {{"axes", axes}, {"wide", 1}});
  }
  Add(s, "ReduceMax", {Floats({2, 33001}, -9, -1)}, {{"axes", Shape{1}}});
  Add(s, "ReduceMin", {Floats({2003, 35}, 1, 9)}, {{"axes", Shape{0}}});
  Add(s, "ReduceSum", {Ints({2003, 35}, -1e15, 1e15)}, {{"axes", Shape{0}}});
  Add(s, "ReduceMax", {Ints({70001}, -1e15, -1)}, {{"axes", Shape{0}}});
  Add(s, "CumSum", {Floats({2, 53, 131})}, {{"axis", 1}, {"exclusive", 1}, {"reverse", 1}});
  Add(s, "TopIndices", {Floats({3, 301, 29})}, {{"axis", 1}, {"k", 9}, {"largest", 1}});
  Add(s, "ExpertLoad", {Ints({3, 301, 4}, -1, 36)}, {{"experts", 37}, {"by_row", 1}});
}

void AddNormalizations(Samples& s) {
  for (const Shape& shape : {Shape{11, 1100}, Shape{3, 101, 37}}) {
    Add(s, "Softmax", {Floats(shape, -9, 9)}, {{"axis", 1}});
    Add(s, "SoftmaxGrad", {Floats(shape), Floats(shape, 0, 0.1)}, {{"axis", 1}});
  }
  for (const int rms : {0, 1}) {
    const Sample::Input x = Floats({3, 45, 131}, 1, 3);
    const Attributes attributes = {{"epsilon", 1e-5}, {"rms", rms}};
    Add(s, "LayerNorm", {x, Floats({131}), Floats({131})}, attributes);
    Add(s, "LayerNormGrad", {Floats(x.type.shape), x, Floats({131})}, attributes);
  }
  for (const Shape& shape : {Shape{7, 31, 33, 5}, Shape{1901, 37}, Shape{37, 1100}}) {
    const Sample::Input x = Floats(shape, -0.5, 1);
    const Sample::Input channels = Floats({shape.back()}, 0.5, 1);
    Add(s, "SquaredDeviation", {x, channels});
    Add(s, "BatchNormSums", {x, x, channels});
    Add(s, "BatchNorm", {x, channels, channels, channels, channels}, {{"epsilon", 1e-5}});
    Add(s, "BatchNormGrad", {x, x, channels, channels, channels, channels});
  }
  const Sample::Input logits = Floats({7, 2053}, -5, 5);
  const Sample::Input labels = Ints({7}, 0, 2052);
  const Attributes smoothed = {{"smoothing", 0.1}, {"classes", 2053}};
  Add(s, "CrossEntropySums", {logits, labels, Floats({7}, 5, 6)}, smoothed);
  Add(s, "CrossEntropyGrad", {logits, labels, Floats({7}, 5, 6), Floats({7}), Floats({7})},
      smoothed);
}

void AddIndexing(Samples& s) {
  Add(s, "Gather", {Floats({19, 1100}), Ints({2, 17}, -21, 21)}, {{"axis", 0}});
  Add(s, "Gather", {Floats({131, 17}), Ints({41}, -17, 16)}, {{"axis", 1}});
  Add(s, "GatherGrad", {Floats({2, 17, 1100}), Ints({2, 17}, -21, 21)},
      {{"axis", 0}, {"extent", 19}});
  Add(s, "GatherGrad", {Floats({131, 41}), Ints({41}, -17, 16)}, {{"axis", 1}, {"extent", 17}});
  const Sample::Input data = Floats({3, 5, 21, 31});
  const Sample::Input indices = Ints({2, 9, 19, 29}, -6, 6);
  Add(s, "GatherElements", {data, indices}, {{"axis", 1}});
  for (const std::string reduction : {"none", "max"}) {
    Add(s, "ScatterElements", {data, indices, Floats(indices.type.shape)},
        {{"axis", 1}, {"reduction", reduction}});
  }
  Add(s, "Transpose", {Floats({3, 131, 97})}, {{"perm", Shape{2, 0, 1}}});
  Add(s, "Transpose", {Floats({5, 37, 7, 33})}, {{"perm", Shape{0, 2, 1, 3}}});
}

void AddProducts(Samples& s) {
  const auto product = [&](const std::string& equation, Shape a, Shape b) {
    Add(s, "MatMul", {Floats(std::move(a)), Floats(std::move(b))}, {{"equation", equation}});
  };
  product("bmk,kn->bmn", {2, 67, 131}, {131, 97});
  product("mk,nk->mn", {131, 97}, {101, 97});
  product("bkm,bkn->nm", {3, 67, 97}, {3, 67, 71});
  product("bhmk,bhnk->bhmn", {2, 3, 53, 67}, {2, 3, 59, 67});
  product("bmhk,bnhk->bhmn", {2, 53, 3, 19}, {2, 59, 3, 19});
  product("mk,bkn->bmn", {37, 41}, {5, 41, 43});
  product("bk,bk->b", {301, 67}, {301, 67});
}

Attributes WindowAttributes(int64_t kernel, int64_t stride) {
  return {{"kernel", Shape{kernel, kernel}},
          {"strides", Shape{stride, stride}},
          {"dilations", Shape{1, 1}},
          {"pads_before", Shape{kernel / 2, kernel / 2}},
          {"pads_after", Shape{kernel / 2, kernel / 2}}};
}

void AddWindows(Samples& s) {
  struct Case {
    int64_t inputs, outputs, groups, kernel, stride;
  };
  for (const auto [inputs, outputs, groups, kernel, stride] : {Case{19, 35, 1, 3, 1},
                                                               {3, 33, 1, 7, 2},
                                                               {32, 48, 1, 1, 2},
                                                               {35, 35, 35, 3, 1},
                                                               {32, 32, 2, 3, 2}}) {
    const Sample::Input x = Floats({3, 11, 13, inputs});
    const Sample::Input w = Floats({outputs, inputs / groups, kernel, kernel});
    const Sample::Input y = Floats({3, 10 / stride + 1, 12 / stride + 1, outputs});
    Attributes attributes = WindowAttributes(kernel, stride);
    attributes.Set("groups", groups);
    attributes.Set("spatial", Shape{11, 13});
    Add(s, "Conv", {x, w}, attributes);
    Add(s, "ConvGradInput", {y, w}, attributes);
    Add(s, "ConvGradWeight", {y, x}, attributes);
  }
  const Sample::Input x = Floats({3, 17, 19, 83});
  const Sample::Input y = Floats({3, 9, 10, 83});
  Attributes attributes = WindowAttributes(3, 2);
  attributes.Set("spatial", Shape{17, 19});
  Add(s, "MaxPool", {x}, attributes);
  Add(s, "MaxPoolGrad", {y, x}, attributes);
  Add(s, "SumPool", {x}, attributes);
  Add(s, "SumPoolGrad", {y}, attributes);
}

void AddAttention(Samples& s) {
  struct Case {
    Shape q, v, bias;
    bool causal = false;
    double dropout = 0;
    int64_t window = 0;
    int64_t document_length = 0;  // On average.
    double cap = 0;
    bool has_sinks = false;
  };
  const std::vector<Case> cases = {
      {{1, 291, 2, 5}, {1, 291, 1, 3}, {}, true},
      {{2, 37, 2, 64}, {2, 141, 2, 80}},
      {{2, 70, 3, 19}, {2, 133, 3, 19}, {2, 1, 1, 133}, false, 0.2},
      {{2, 261, 1, 4}, {2, 139, 1, 4}, {1, 1, 261, 139}, true, 0.1},
      {{1, 259, 2, 3}, {1, 131, 2, 3}, {1, 2, 259, 1}},
      {.q = {1, 330, 2, 8}, .v = {1, 330, 1, 8}, .causal = true, .window = 45, .has_sinks = true},
      {.q = {2, 291, 1, 16}, .v = {2, 291, 1, 8}, .causal = true, .document_length = 70},
      {.q = {1, 300, 2, 3},
       .v = {1, 310, 1, 5},
       .bias = {1, 1, 300, 310},
       .causal = true,
       .dropout = 0.1,
       .window = 150,
       .document_length = 120,
       .cap = 0.4,
       .has_sinks = true}};
  for (const auto& [q, v, bias, causal, dropout, window, document_length, cap, has_sinks] : cases) {
    std::vector inputs = {Floats(q), Floats({v[0], v[1], v[2], q[3]}), Floats(v)};
    if (!bias.empty()) inputs.push_back(Floats(bias));
    if (dropout > 0) inputs.push_back(Key());
    if (document_length > 0) inputs.push_back(Ints({q[0], q[1]}, 0, document_length - 1));
    Attributes attributes = {{"scale", 0.3},
                             {"causal", causal},
                             {"has_bias", !bias.empty()},
                             {"dropout", dropout},
                             {"stream", 5},
                             {"window", window},
                             {"has_documents", document_length > 0},
                             {"cap", cap}};
    Add(s, "Attention", inputs, attributes);
    if (has_sinks) {
      s.back().sample.inputs.push_back(Floats({q[2]}, -2, 5));
      s.back().sample.attributes.Set("has_sinks", 1);
    }
    const Sample::Input out = Floats({q[0], q[1], q[2], v[3]});
    inputs.insert(inputs.begin() + 3, {out, Floats({q[0], q[1], q[2]}, 4, 5), out});
    attributes.Set("bias_gradient", !bias.empty());
    Add(s, "AttentionGrad", inputs, attributes);
  }
}

// Over several chunks, the last of them short, with a few documents to a row. One case has more
// heads than a GPU has workers, as every real model has more chunks.
void AddScans(Samples& s) {
  const auto add = [&](const std::string& op, std::vector<Sample::Input> inputs,
                       const Sample::Input& dy, bool has_documents, const Attributes& attributes) {
    const Shape tokens(dy.type.shape.begin(), dy.type.shape.begin() + 2);
    const size_t operands = inputs.size();
    if (has_documents) inputs.push_back(Ints(tokens, -20.0 * tokens[1], tokens[1]));
    Add(s, op, inputs, attributes);
    inputs.insert(inputs.begin() + operands, dy);
    Add(s, op + "Grad", inputs, attributes);
  };
  struct Case {
    Shape keys;
    int64_t heads, value_width, decays, delta;
    double strongest;
    bool has_documents;
  };
  for (const auto& [keys, heads, width, decays, delta, strongest, has_documents] :
       {Case{{1, 139, 1, 70}, 2, 67, 1, 1, -0.05, false},
        {{2, 135, 2, 9}, 2, 5, 1, 1, -0.1, true},
        {{2, 69, 2, 4}, 18, 3, 1, 0, -0.1, true},
        {{1, 3, 259, 2}, 259, 2, 1, 0, -0.1, false},
        {{1, 133, 1, 19}, 2, 7, 19, 1, -0.1, true},
        {{1, 66, 1, 131}, 1, 3, 131, 0, -0.2, false},
        {{1, 130, 1, 8}, 2, 8, 1, 1, -200, false},
        {{1, 70, 1, 8}, 1, 8, 8, 1, -200, false}}) {
    const double bound = 1.5 / std::sqrt(keys[3]);
    const Sample::Input values = Floats({keys[0], keys[1], heads, width});
    add("LinearAttention",
        {Floats(keys), Floats(keys, -bound, bound), values,
         Floats({keys[0], keys[1], heads, decays}, strongest, 0),
         Floats({keys[0], keys[1], heads}, 0, 1)},
        values, has_documents, {{"delta", delta}});
  }
  for (const bool has_documents : {false, true}) {
    const Sample::Input x = Floats({2, 37, has_documents ? 5 : 83});
    const Sample::Input of_states = Floats({2, 37, 3});
    add("SelectiveScan",
        {x, Floats(x.type.shape, 0, 0.3), Floats({x.type.shape[2], 3}, has_documents ? -1 : -9, 0),
         of_states, of_states},
        x, has_documents, {});
    const Sample::Input wide = Floats({2, 71, has_documents ? 520 : 37});
    add("CausalConv", {wide, Floats({wide.type.shape[2], 4})}, wide, has_documents,
        {{"dilation", has_documents ? 1 : 3}});
  }
}

// Long in the inner width, in the model's, and in one expert's rows; and with many experts.
void AddExperts(Samples& s) {
  struct Case {
    int form;  // The operator's own sample that has the activation and the biases.
    Shape tokens, up;
    int64_t choices, last_id;
  };
  for (const auto& [form, tokens, up, choices, last_id] : {Case{1, {2, 23}, {3, 2, 301, 37}, 2, 3},
                                                           {2, {41}, {2, 1, 21, 601}, 2, 1},
                                                           {0, {3, 131}, {4, 2, 32, 72}, 3, 0},
                                                           {1, {97}, {40, 2, 16, 64}, 4, 39}}) {
    Sample sample = InfoOf("Experts").Samples()[form];
    sample.attributes.Set("experts", up[0]);
    const auto along = [&, leading = tokens](int64_t last) {
      Shape shape = leading;
      shape.push_back(last);
      return shape;
    };
    const auto weight = [](const Shape& shape) {
      return Floats(shape, -2 / std::sqrt(shape.back()), 2 / std::sqrt(shape.back()));
    };
    std::vector inputs = {Floats(along(up[3])),          Ints(along(choices), -1, last_id),
                          Floats(along(choices)),        weight(up),
                          weight({up[0], up[3], up[2]}), Floats({up[0], up[1], up[2]}),
                          Floats({up[0], up[3]})};
    inputs.resize(sample.inputs.size());
    Add(s, "Experts", inputs, sample.attributes);
  }
}

// Rows shorter and longer than a tile, in several bands.
void AddFused(Samples& s) {
  const auto add = [&](Shape shape, std::vector<Sample::Input> inputs, const char* code,
                       std::vector<Formula::Result> results,
                       std::optional<Formula::Dropout> dropout = std::nullopt) {
    const int count = inputs.size() - (dropout ? 1 : 0);
    Attributes attributes =
        AttributesOf({std::move(shape), count, {}, std::move(results), dropout});
    attributes.Set("code", code);
    Add(s, "Fused", std::move(inputs), attributes);
  };
  for (const Shape& shape : {Shape{1201, 40}, Shape{35, 2104}}) {
    add(shape, {Floats(shape, -0.5, 1), Floats({1, shape[1]}), Floats({shape[0], 1})},
        "Exp 1, Tanh 2, Mul 0 3, Add 5 4", {{5, DType::kFloat32, true}, {4}, {6}});
  }
  add({50024}, {Floats({50024}), Key()}, "Dropout 0, Gelu 1", {{2}},
      Formula::Dropout{0.3, 7, 24, 12506, 30000, 120000});
  const Sample::Input x = Floats({131, 200});
  const Sample::Input vector = Floats({200});
  Add(s, "AddLayerNorm", {x, x, vector, vector}, {{"epsilon", 1e-5}});
  Add(s, "AddLayerNormGrad", {x, x, vector, x}, {{"epsilon", 1e-5}});
  Add(s, "BatchMoments", {Floats({1031, 40}, 3, 5)});
  Add(s, "LabelledRows", {Ints({16411}, -1, 0)}, {{"ignored", -1}, {"places", 16640}});
  Add(s, "RouteTokens", {Ints({2053, 6}, -1, 40), Ints({40}, -1, 8)}, {{"members", 9}});
  Add(s, "GatherSum", {Floats({700, 72}), Ints({401, 4}, -200, 699)});
  Add(s, "FusedCrossEntropy", {Floats({7, 5056}, -4, 4), Ints({7}, -1, 5002), Floats({7})},
      {{"smoothing", 0.1}, {"classes", 5003}});
  Add(s, "GatherGradInto", {Floats({301, 72}), Floats({400, 72}), Ints({400}, 0, 300)},
      {{"axis", 0}, {"extent", 301}});
  const Sample::Input flat = Floats({20011}, 0.1, 1);
  const Sample::Input few = Floats({24}, 0.1, 1);
  Add(s, "FusedSquares", {Doubles({1}), flat, few, flat});
  Add(s, "FusedUpdate",
      {Doubles({kSettingCount}), Doubles({kTotalCount}), few, few, few, few, flat, flat, flat,
       flat},
      {{"rule", "AdamWUpdate"}, {"copy_to", static_cast<int>(DType::kBFloat16)}});
}

// Widths that are whole vectors, for which a back end may have kernels of their own.
void AddWholeVectors(Samples& s) {
  for (const auto& [shape, rms] :
       {std::pair{Shape{1100, 8}, 0}, {{37, 768}, 0}, {{19, 2056}, 1}, {{3, 8192}, 0}}) {
    const Sample::Input x = Floats(shape);
    const Sample::Input vector = Floats({shape[1]});
    const Attributes attributes = {{"epsilon", 1e-5}, {"rms", rms}};
    Add(s, "LayerNorm", {Floats(shape, 1, 3), vector}, attributes);
    Add(s, "LayerNormGrad", {x, Floats(shape, 1, 3), vector}, attributes);
    Add(s, "AddLayerNorm", {x, x, vector, vector}, attributes);
    Add(s, "AddLayerNormGrad", {x, x, vector, x}, attributes);
  }
  for (const auto& [shape, axes] : {std::pair{Shape{301, 264}, Shape{0}},
                                    {{5003, 8}, {0}},
                                    {{3, 4104}, {0}},
                                    {{2, 21, 23, 24}, {1, 2}},
                                    {{5, 3, 7, 8}, {0, 2}}}) {
    Add(s, "ReduceSum", {Floats(shape, -0.5, 1)}, {{"axes", axes}, {"wide", 1}});
  }
  // Each row starts at another distance from a vector's boundary.
  Add(s, "FusedCrossEntropy", {Floats({9, 16411}, -9, 9), Ints({9}, -1, 16410), Floats({9})},
      {{"smoothing", 0.0}, {"classes", 16411}});
  // The same for a vocabulary that is split.
  const Sample::Input logits = Floats({3, 16411}, -9, 9);
  const Sample::Input labels = Ints({3}, -1, 16410);
  const Sample::Input shifts = Floats({3}, 9, 10);
  const Attributes smoothed = {{"smoothing", 0.1}, {"classes", 16411}};
  Add(s, "ReduceMax", {logits}, {{"axes", Shape{1}}, {"wide", 1}});
  Add(s, "CrossEntropySums", {logits, labels, shifts}, smoothed);
  Add(s, "CrossEntropyGrad", {logits, labels, shifts, Floats({3}), Floats({3})}, smoothed);
  // Each row is picked many times.
  Add(s, "GatherGrad", {Floats({533, 16}), Ints({533}, -6, 5)}, {{"axis", 0}, {"extent", 5}});
  Add(s, "Rotary", {Floats({2, 9, 3, 32}), Floats({1, 9, 1, 32}), Floats({2, 9, 1, 32})},
      {{"adjoint", 1}});
}

}  // namespace

std::vector<NamedSample> LargeSamples() {
  Samples samples;
  for (const auto add :
       {AddElementwise, AddReductions, AddNormalizations, AddIndexing, AddProducts, AddWindows,
        AddAttention, AddScans, AddExperts, AddFused, AddWholeVectors}) {
    add(samples);
  }
  return samples;
}

}  // namespace partita
