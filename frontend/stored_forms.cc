#include "frontend/stored_forms.h"

#include <algorithm>
#include <optional>

#include "io/glob.h"

namespace partita {
namespace {

// The stored tensor's shard with the same elements as a parameter's, which lies within it.
Shard StoredShard(const StoredForm& form, const Shard& shard) {
  Shard stored;
  for (const std::vector<int>& axes : form.dims) {
    std::vector<Span>& spans = stored.dims.emplace_back();
    for (const int axis : axes)
      spans.insert(spans.end(), shard.dims[axis].begin(), shard.dims[axis].end());
  }
  return stored;
}

// From the elements of that stored shard to their places in an array of the parameter's.
StridedCopy CopyFromStored(const StoredForm& form, const Shape& part, const Shape& strides) {
  StridedCopy copy;
  for (const std::vector<int>& axes : form.dims) {
    for (const int axis : axes) {
      copy.extents.push_back(part[axis]);
      copy.target_strides.push_back(strides[axis]);
    }
  }
  copy.source_strides = RowMajorStrides(copy.extents);
  return copy;
}

// The values of a parameter's `part`, as they lie in a stored tensor's part of that shape.
Array InStoredOrder(const StoredForm& form, const Array& values, const Shard& part,
                    const Shape& stored_shape) {
  const Shape shape = part.LocalShape();
  Array stored(values.dtype(), stored_shape);
  CopyOnHost(Simplify(Reversed(CopyFromStored(form, shape, RowMajorStrides(shape)))),
             SizeOf(values.dtype()), values.data(), stored.data());
  return stored;
}

}  // namespace

std::vector<std::string> StoredForm::TensorNames(const Shape& shape) const {
  std::vector<std::string> names;
  for (const StoredRows& piece : pieces) names.push_back(piece.name);
  if (!pieces.empty()) return names;
  if (endings.empty()) return {name};
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    for (const std::string& ending : endings)
      names.push_back(fmt::format("{}{}{}", name, expert, ending));
  }
  return names;
}

Shape StoredForm::TensorShape(const Shape& shape) const {
  return dims.empty() ? shape : StoredShard(*this, Shard::Whole(shape)).GlobalShape();
}

const StoredForms::Parameter* FormsOf(const Model& model, const std::string& parameter) {
  if (!model.stored_forms) return nullptr;
  const auto found = model.stored_forms->parameters.find(parameter);
  return found == model.stored_forms->parameters.end() ? nullptr : &found->second;
}

Array ReadFromForm(const StoredForm& form, const std::vector<LazyTensor>& tensors,
                   const Shard& shard) {
  if (form.dims.empty()) return tensors[0].read(shard);
  const Shape shape = shard.LocalShape();
  if (NumElements(shape) == 0) return {DType::kFloat32, shape};
  const Shape whole = shard.GlobalShape();
  const Shape strides = RowMajorStrides(shape);
  const int64_t endings = std::ssize(form.endings);
  // It has no experts to read one by one.
  if (endings == 0 && shape.size() < 3) {
    const Array values = tensors[0].read(StoredShard(form, shard));
    Array result(values.dtype(), shape);
    CopyOnHost(Simplify(CopyFromStored(form, shape, strides)), SizeOf(values.dtype()),
               values.data(), result.data());
    return result;
  }
  const std::vector<int64_t> experts = shard.GlobalIndices(0);
  const std::vector<int64_t> parts = endings > 1 ? shard.GlobalIndices(1) : std::vector<int64_t>{0};
  std::optional<Array> result;
  Shard piece = shard;
  for (int64_t e = 0; e < std::ssize(experts); ++e) {
    piece.dims[0] = {{whole[0], experts[e], 1}};
    for (int64_t p = 0; p < std::ssize(parts); ++p) {
      const Array values = tensors[experts[e] * endings + parts[p]].read(StoredShard(form, piece));
      if (!result) result = Array(values.dtype(), shape);
      if (values.dtype() != result->dtype())
        result = result->CastTo(AccumulatorOf(std::max(values.dtype(), result->dtype())));
      StridedCopy copy = CopyFromStored(form, piece.LocalShape(), strides);
      copy.target_offset = e * strides[0] + (p > 0 ? p * strides[1] : 0);
      CopyOnHost(Simplify(copy), SizeOf(result->dtype()), values.CastTo(result->dtype()).data(),
                 result->data());
    }
  }
  return *result;
}

LazyTensor TensorInForm(const StoredForm& form, int64_t index, const LazyTensor& parameter) {
  if (form.dims.empty()) return parameter;
  const int64_t endings = std::ssize(form.endings);
  Shard whole = Shard::Whole(parameter.shape);
  if (endings > 0) whole.dims[0] = {{parameter.shape[0], index / endings, 1}};
  if (endings > 1) whole.dims[1] = {{endings, index % endings, 1}};
  const Shape shape = form.TensorShape(parameter.shape);
  const Shape local = whole.LocalShape();
  const std::vector<int>& axes = form.dims[0];
  const auto is_single = [](int64_t extent) { return extent == 1; };
  if (axes.size() == 1 && std::all_of(local.begin(), local.begin() + axes[0], is_single)) {
    return {shape, [form, whole, parameter](const Shard& rows) {
              Shard part = whole;
              part.dims[form.dims[0][0]] = rows.dims[0];
              return InStoredOrder(form, parameter.read(part), part, rows.LocalShape());
            }};
  }
  // Its rows are no runs of the parameter's, so all of it is held until the last has been read.
  return {shape, [form, whole, parameter, shape,
                  held = std::optional<Array>()](const Shard& rows) mutable {
            if (!held) held = InStoredOrder(form, parameter.read(whole), whole, shape);
            Array values = ExtractShard(*held, rows);
            if (rows.Begin(0) + values.shape()[0] == shape[0]) held.reset();
            return values;
          }};
}

bool NamesParameter(const std::string& glob, const Model& model, const std::string& parameter,
                    std::string_view setting) {
  if (MatchesGlob(glob, parameter)) return true;
  const StoredForms::Parameter* stored = FormsOf(model, parameter);
  if (stored == nullptr) return false;
  std::vector<std::string> in_part;  // A name that it matches, and one that it does not.
  for (const StoredForm& form : stored->forms) {
    const std::vector<std::string> names = form.TensorNames(stored->shape);
    const auto matches = [&](const std::string& name) { return MatchesGlob(glob, name); };
    const auto missed = std::ranges::find_if_not(names, matches);
    if (missed == names.end()) return true;
    const auto matched = std::ranges::find_if(names, matches);
    if (matched != names.end() && in_part.empty()) in_part = {*matched, *missed};
  }
  if (in_part.empty()) return false;
  throw InputError(
      "{} '{}' matches '{}' but not '{}', and both are parts of the one parameter '{}'; match all "
      "of its parts or none",
      setting, glob, in_part[0], in_part[1], parameter);
}

}  // namespace partita
