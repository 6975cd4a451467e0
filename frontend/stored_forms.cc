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

}  // namespace

std::vector<std::string> StoredForm::TensorNames(const Shape& shape) const {
  if (endings.empty()) return {name};
  std::vector<std::string> names;
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    for (const std::string& ending : endings)
      names.push_back(fmt::format("{}{}{}", name, expert, ending));
  }
  return names;
}

Shape StoredForm::TensorShape(const Shape& shape) const {
  return StoredShard(*this, Shard::Whole(shape)).GlobalShape();
}

const StoredForms::Parameter* FormsOf(const Model& model, const std::string& parameter) {
  if (!model.stored_forms) return nullptr;
  const auto found = model.stored_forms->parameters.find(parameter);
  return found == model.stored_forms->parameters.end() ? nullptr : &found->second;
}

Array ReadFromForm(const StoredForm& form, const std::vector<LazyTensor>& tensors,
                   const Shard& shard) {
  const Shape shape = shard.LocalShape();
  if (NumElements(shape) == 0) return {DType::kFloat32, shape};
  const Shape whole = shard.GlobalShape();
  const Shape strides = RowMajorStrides(shape);
  const int64_t endings = std::ssize(form.endings);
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
      copy.target_offset = e * strides[0] + p * strides[1];
      CopyOnHost(Simplify(copy), SizeOf(result->dtype()), values.CastTo(result->dtype()).data(),
                 result->data());
    }
  }
  return *result;
}

LazyTensor TensorInForm(const StoredForm& form, int64_t index, const LazyTensor& parameter) {
  const auto read = [form, index, parameter](const Shard& rows) {
    const int64_t endings = std::ssize(form.endings);
    Shard part = Shard::Whole(parameter.shape);
    if (endings > 0) part.dims[0] = {{parameter.shape[0], index / endings, 1}};
    if (endings > 1) part.dims[1] = {{endings, index % endings, 1}};
    PARTITA_CHECK(form.dims[0].size() == 1);
    part.dims[form.dims[0][0]] = rows.dims[0];
    const Array values = parameter.read(part);
    const Shape shape = part.LocalShape();
    Array stored(values.dtype(), rows.LocalShape());
    CopyOnHost(Simplify(Reversed(CopyFromStored(form, shape, RowMajorStrides(shape)))),
               SizeOf(values.dtype()), values.data(), stored.data());
    return stored;
  };
  return {form.TensorShape(parameter.shape), read};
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
