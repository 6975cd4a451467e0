#include "frontend/located_weights.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "frontend/quantized.h"
#include "frontend/stacked_rows.h"
#include "frontend/stored_forms.h"

namespace partita {
namespace {

// What transformers adds to the name of a quantised tensor.
constexpr const char* kFp8Scales = "_scale_inv";
constexpr const char* kMxfp4Blocks = "_blocks";
constexpr const char* kMxfp4Exponents = "_scales";

using ShardReader = std::function<Array(const Shard&)>;

class Locator {
 public:
  Locator(const Model& model, const StoredArrays& arrays, const std::string& path,
          const std::string& config_path)
      : model_(model), arrays_(arrays), path_(path), config_path_(config_path) {}

  LocatedWeights Locate() && {
    const auto readers = std::make_shared<std::map<std::string, ShardReader>>();
    for (const TensorId t : model_.graph.TensorsOfKind(TensorKind::kParameter)) {
      const Tensor& parameter = model_.graph.tensors[t];
      const StoredForms::Parameter* stored = FormsOf(model_, parameter.name);
      (*readers)[parameter.name] =
          stored == nullptr ? AsItIs(parameter) : InAnyForm(parameter, stored->forms);
    }
    located_.reader = [readers](const std::string& name, const Shard& shard) {
      return readers->at(name)(shard);
    };
    return std::move(located_);
  }

 private:
  ShardReader AsItIs(const Tensor& parameter) {
    std::string name = parameter.name;
    if (const auto aliases = model_.aliases.find(name); aliases != model_.aliases.end()) {
      for (const std::string& alias : aliases->second) {
        if (!arrays_.contains(name) && arrays_.contains(alias)) name = alias;
      }
    }
    located_.tensors[parameter.name] = name;
    return Floats(name, parameter.shape).read;
  }

  ShardReader InAnyForm(const Tensor& parameter, const std::vector<StoredForm>& forms) {
    const std::string& prefix = model_.stored_forms->optional_prefix;
    for (size_t index = 0; index < forms.size(); ++index) {
      for (const size_t dropped : {size_t{0}, prefix.size()}) {
        StoredForm form = forms[index];
        form.name.erase(0, dropped);
        const std::string first = form.TensorNames({1})[0];
        const bool is_packed = IsTransposed(form) && arrays_.contains(first + kMxfp4Blocks);
        if (!is_packed && !arrays_.contains(first)) continue;
        located_.forms[parameter.name] = index;
        if (form.IsPlain()) {
          located_.tensors[parameter.name] = first;
          if (model_.stored_forms->integers.contains(parameter.name))
            return Integers(first, parameter.shape);
        }
        if (!form.pieces.empty()) return InPieces(form.pieces, parameter.shape);
        return is_packed ? InMxfp4(form, parameter.shape) : InForm(form, parameter.shape);
      }
    }
    RefuseMissing(forms[0].TensorNames({1})[0]);
  }

  // With the inputs, which are the parameter's last axis, before the outputs.
  static bool IsTransposed(const StoredForm& form) {
    return form.endings.empty() && form.dims.size() == 3 && form.dims[1] > form.dims[2];
  }

  ShardReader InForm(const StoredForm& form, const Shape& shape) {
    std::vector<LazyTensor> tensors;
    for (const std::string& name : form.TensorNames(shape))
      tensors.push_back(Floats(name, form.TensorShape(shape)));
    return std::bind_front(ReadFromForm, form, std::move(tensors));
  }

  ShardReader InPieces(const std::vector<StoredRows>& pieces, Shape shape) {
    std::vector<Rows> runs;
    for (const StoredRows& piece : pieces) {
      shape[0] = piece.total;
      runs.push_back({Floats(piece.name, shape), piece.first, piece.count});
      if (piece.count < piece.total) located_.in_pieces[piece.name] = runs.back().tensor;
    }
    return StackedRows(std::move(runs)).read;
  }

  // As floats, which is how the graph holds every parameter.
  ShardReader Integers(const std::string& name, const Shape& shape) {
    const StoredArray& array = Use(name);
    if (array.shape != shape || array.byte_float != ByteFloat::kNo)
      RefuseType(array, "integers", shape);
    return [array, files = files_](const Shard& part) {
      const Array values = files->Read(array, part);
      Array floats = values.CastTo(DType::kFloat32);
      if (floats.ToInts() == values.ToInts()) return floats;
      throw InputError("{}: tensor '{}' has integers past 2^24, the limit for a stored table",
                       array.path, array.name);
    };
  }

  // Its runs lie along the inputs, so those come last.
  ShardReader InMxfp4(StoredForm form, const Shape& shape) {
    std::swap(form.dims[1], form.dims[2]);
    const LazyTensor tensor =
        WidenedMxfp4(Use(form.name + kMxfp4Blocks), Use(form.name + kMxfp4Exponents),
                     form.TensorShape(shape), files_);
    return std::bind_front(ReadFromForm, form, std::vector{tensor});
  }

  LazyTensor Floats(const std::string& name, const Shape& shape) {
    const StoredArray& array = Use(name);
    const bool is_fp8 = array.byte_float == ByteFloat::kE4M3;
    if (array.shape != shape || !(is_fp8 || IsFloat(array.dtype)))
      RefuseType(array, "floats", shape);
    if (is_fp8) {
      if (!block_) block_.emplace(ScaleBlockOf(config_path_));
      return WidenedFp8(array, Use(name + kFp8Scales), *block_, files_);
    }
    if (arrays_.contains(name + kFp8Scales)) {
      throw InputError(
          "{}: tensor '{}' is not in FP8 but has scales, which may or may not have been applied; "
          "use the weights as they were published",
          array.path, name);
    }
    return {shape, [array, files = files_](const Shard& part) { return files->Read(array, part); }};
  }

  const StoredArray& Use(const std::string& name) {
    const auto found = arrays_.find(name);
    if (found == arrays_.end()) RefuseMissing(name);
    located_.used.insert(name);
    return found->second;
  }

  [[noreturn]] static void RefuseType(const StoredArray& array, const char* wanted,
                                      const Shape& shape) {
    throw InputError(
        "{}: tensor '{}' is {}, but the model needs {} of shape {}; use this model's weights",
        array.path, array.name, ToString(TensorType{array.dtype, array.shape}), wanted,
        ToString(shape));
  }

  [[noreturn]] void RefuseMissing(const std::string& name) const {
    throw InputError("{}: lacks the model's tensor '{}'; it holds {}. Are they this model's?",
                     path_, name, ListNames(arrays_));
  }

  const Model& model_;
  const StoredArrays& arrays_;
  const std::string& path_;
  const std::string& config_path_;
  const std::shared_ptr<ArrayReader> files_ = std::make_shared<ArrayReader>();
  std::optional<std::optional<Shape>> block_;  // Once the config has been read.
  LocatedWeights located_;
};

}  // namespace

LocatedWeights LocateWeights(const Model& model, const StoredArrays& arrays,
                             const std::string& path, const std::string& config_path) {
  return Locator(model, arrays, path, config_path).Locate();
}

void RequireTiesHold(const Model& model, const StoredArrays& arrays,
                     const LocatedWeights& weights) {
  const std::map<std::string, std::string>& located = weights.tensors;
  const auto differs = [&](const std::string& parameter, const std::string& other,
                           bool transposed) {
    return located.contains(parameter) && arrays.contains(other) &&
           located.at(parameter) != other &&
           !HoldTheSame(LazyTensorOf(arrays.at(located.at(parameter))),
                        LazyTensorOf(arrays.at(other)), transposed);
  };
  const auto refuse = [&](const std::string& parameter, const std::string& other,
                          const char* remedy) {
    throw InputError("{}: '{}' differs from '{}', to which {} ties it; {}", arrays.at(other).path,
                     other, located.at(parameter), model.path, remedy);
  };
  for (const auto& [parameter, aliases] : model.aliases) {
    for (const std::string& alias : aliases) {
      if (differs(parameter, alias, false))
        refuse(parameter, alias, "leave one out, or set \"tie_word_embeddings\" to false");
    }
  }
  for (const auto& [name, copy] : model.copies) {
    if (differs(copy.original, name, copy.transposed))
      refuse(copy.original, name, "pass `as-exported` to keep them apart");
  }
}

}  // namespace partita
