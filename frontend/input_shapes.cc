#include "frontend/input_shapes.h"

#include <fmt/ranges.h>

#include <map>
#include <set>

namespace partita {
namespace {

constexpr int64_t kMaxExtent = int64_t{1} << 31;
constexpr double kMaxElements = 0x1p40;
constexpr int64_t kAssumedBatch = 2;
// Large enough to survive the strides of a convolutional network.
constexpr int64_t kAssumedExtent = 32;

// One place where an open dimension occurs.
struct Use {
  const DeclaredInput* input;
  size_t axis;
  std::string symbol;
};

// A dimension with no symbol goes by "input:axis".
std::string SymbolOf(const DeclaredInput& input, size_t axis) {
  const std::string& symbol = input.dims[axis].symbol;
  return symbol.empty() ? fmt::format("{}:{}", input.name, axis) : symbol;
}

std::string SettingFor(const Use& use) {
  if (use.axis > 1) return fmt::format("`dim={}=N`", use.symbol);
  return use.axis == 0 ? "`batch=N`" : "`seq=N`";
}

class Resolver {
 public:
  Resolver(const std::string& path, const std::vector<DeclaredInput>& inputs)
      : path_(path), inputs_(inputs) {
    for (const DeclaredInput& input : inputs) {
      for (size_t axis = 0; axis < input.dims.size(); ++axis) {
        if (!input.dims[axis].extent) uses_.push_back({&input, axis, SymbolOf(input, axis)});
      }
    }
  }

  void SetByName(const std::map<std::string, int64_t>& dims) {
    std::set<std::string> symbols;
    for (const Use& use : uses_) symbols.insert(use.symbol);
    for (const auto& [symbol, extent] : dims) {
      if (!symbols.contains(symbol)) {
        throw InputError("{}: `dim` {} names no open dimension; the model's are: {}", path_, symbol,
                         symbols.empty() ? "none" : fmt::to_string(fmt::join(symbols, ", ")));
      }
      extents_[symbol] = extent;
    }
  }

  // All inputs have one number of rows, so one that is known settles the others.
  void SetBatch(std::optional<int64_t> batch) {
    for (const DeclaredInput& input : inputs_) {
      if (input.dims.empty()) continue;
      const std::optional<int64_t> rows = ExtentOf(input, 0);
      if (batch && rows && *batch != *rows) {
        throw InputError(
            "{}: input '{}' has its batch fixed at {}, not {}; use `batch={}`, or export the model "
            "with a symbolic batch",
            path_, input.name, *rows, *batch, *rows);
      }
      if (rows) batch = rows;
    }
    if (batch) SetAxis(0, *batch);
  }

  void SetSequence(int64_t sequence) {
    SetAxis(1, sequence);
    for (const DeclaredInput& input : inputs_) {
      if (input.dims.size() > 1 && ExtentOf(input, 1) == sequence) return;
    }
    throw InputError("{}: no input has an open second dimension for `seq={}`; leave it out", path_,
                     sequence);
  }

  void SetFromData(const std::map<std::string, Shape>& shapes) {
    for (const Use& use : uses_) {
      const auto shape = shapes.find(use.input->name);
      if (use.axis > 0 && shape != shapes.end() && shape->second.size() == use.input->dims.size()) {
        extents_.emplace(use.symbol, shape->second[use.axis]);
      }
    }
  }

  void AssumeRest(std::vector<std::string>& warnings) {
    for (const Use& use : uses_) {
      const int64_t extent = use.axis == 0 ? kAssumedBatch : kAssumedExtent;
      if (!extents_.emplace(use.symbol, extent).second) continue;
      if (use.axis == 0) SetAxis(0, extent);
      warnings.push_back(fmt::format("dimension '{}' is open and taken as {}; {} sets it",
                                     use.symbol, extent, SettingFor(use)));
    }
  }

  Shape ShapeOf(const DeclaredInput& input) const {
    Shape shape;
    double elements = 1;
    for (size_t axis = 0; axis < input.dims.size(); ++axis) {
      const std::optional<int64_t> extent = ExtentOf(input, axis);
      if (!extent) {
        const Use use{&input, axis, SymbolOf(input, axis)};
        throw InputError("{}: dimension '{}' of input '{}' is open; set it with {}", path_,
                         use.symbol, input.name, SettingFor(use));
      }
      if (*extent < 1 || *extent > kMaxExtent) {
        throw InputError("{}: dimension {} of input '{}' is {}; it must be from 1 to {}", path_,
                         axis, input.name, *extent, kMaxExtent);
      }
      shape.push_back(*extent);
      elements *= *extent;
    }
    if (elements > kMaxElements) {
      throw InputError("{}: input '{}' has shape {}, over the limit of 2^40 elements", path_,
                       input.name, ToString(shape));
    }
    return shape;
  }

 private:
  std::optional<int64_t> ExtentOf(const DeclaredInput& input, size_t axis) const {
    if (input.dims[axis].extent) return input.dims[axis].extent;
    const auto found = extents_.find(SymbolOf(input, axis));
    return found == extents_.end() ? std::nullopt : std::optional(found->second);
  }

  void SetAxis(size_t axis, int64_t extent) {
    for (const Use& use : uses_) {
      if (use.axis == axis) extents_.emplace(use.symbol, extent);
    }
  }

  const std::string& path_;
  const std::vector<DeclaredInput>& inputs_;
  std::vector<Use> uses_;
  std::map<std::string, int64_t> extents_;  // By symbol. The first to be set stays.
};

}  // namespace

std::vector<Shape> ResolveInputShapes(const std::string& path,
                                      const std::vector<DeclaredInput>& inputs,
                                      const ModelOptions& options,
                                      std::vector<std::string>& warnings) {
  Resolver resolver(path, inputs);
  resolver.SetByName(options.dims);
  resolver.SetBatch(options.batch);
  if (options.sequence) resolver.SetSequence(*options.sequence);
  resolver.SetFromData(options.data_shapes);
  if (options.assume_open_dims) resolver.AssumeRest(warnings);
  std::vector<Shape> shapes;
  shapes.reserve(inputs.size());
  for (const DeclaredInput& input : inputs) shapes.push_back(resolver.ShapeOf(input));
  return shapes;
}

}  // namespace partita
