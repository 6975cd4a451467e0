#include "runtime/data/sequences.h"

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "graph/arithmetic.h"

namespace partita {
namespace {

constexpr const char* kIds = "input_ids";
constexpr const char* kTypes = "token_type_ids";
// The first three change what the model computes. The rest, Megatron's and TRL's, say which labels
// count.
constexpr auto kCompanions = std::to_array<const char*>(
    {kMaskTensor, kPositionsTensor, kTypes, "loss_mask", "completion_mask", "assistant_masks"});
constexpr int64_t kTokensAtOnce = 1 << 16;

bool IsCompanion(const std::string& name) { return std::ranges::count(kCompanions, name) > 0; }

// The one input that takes a row of tokens, or null.
const DataField* IdsField(const std::vector<DataField>& fields) {
  const auto takes_tokens = [](const DataField& field) {
    return field.dtype == DType::kInt64 && field.row_shape.size() == 1 && !field.is_labels &&
           (field.name == kIds || (field.limit && !IsCompanion(field.name)));
  };
  if (std::ranges::count_if(fields, takes_tokens) != 1) return nullptr;
  return &*std::ranges::find_if(fields, takes_tokens);
}

bool LabelsEachToken(const DataField& field, const DataField& ids) {
  return field.is_labels && field.dtype == DType::kInt64 && field.row_shape == ids.row_shape;
}

bool IsCausal(const DataOptions& options, const ModelTraits& model) {
  return model.is_causal || options.labels == DataOptions::Labels::kShift;
}

}  // namespace

// How the labels that count relate to the ids.
struct Sequences::Agreement {
  int64_t counted = 0;
  int64_t repeats = 0;  // Equal to the id at their own position.
  int64_t follows = 0;  // Equal to the next id, or at a row's end.
};

Columns::const_iterator Sequences::IdsAsLabels(const DataField& field, const Columns& tensors,
                                               const std::vector<DataField>& fields,
                                               const DataOptions& options,
                                               const ModelTraits& model) {
  const DataField* ids = IdsField(fields);
  if (ids == nullptr || !LabelsEachToken(field, *ids) || !tensors.contains(ids->name) ||
      !IsCausal(options, model) || options.labels == DataOptions::Labels::kKeep ||
      (model.repeated_labels != ModelTraits::RepeatedLabels::kShift && !options.labels)) {
    return tensors.end();
  }
  const auto stored = tensors.find(ids->name);
  // Such a tensor is likely to be the labels, under another name.
  const bool has_rival = std::ranges::any_of(tensors, [&](const auto& entry) {
    const auto& [name, column] = entry;
    return !IsFloat(column.dtype) && column.shape == stored->second.shape && !IsCompanion(name) &&
           name != "special_tokens_mask" && std::ranges::count(fields, name, &DataField::name) == 0;
  });
  return has_rival ? tensors.end() : stored;
}

std::optional<Sequences> Sequences::Of(const std::string& source, const Columns& tensors,
                                       const std::vector<DataField>& fields,
                                       const std::optional<Documents>& documents,
                                       const DataOptions& options, const ModelTraits& model,
                                       int64_t sample) {
  const DataField* ids = IdsField(fields);
  const auto labels = std::ranges::find_if(fields, [&](const DataField& field) {
    return ids != nullptr && LabelsEachToken(field, *ids);
  });
  const bool must_shift = options.labels == DataOptions::Labels::kShift;
  if (must_shift && (labels == fields.end() || model.shifts_labels)) {
    throw InputError("{}: `labels=shift` is for a model that {}; leave it out", source,
                     model.shifts_labels ? "does not shift them itself"
                                         : "takes one row of ids, and a label for each");
  }
  if (ids == nullptr) return std::nullopt;

  Sequences sequences;
  sequences.field_ = ids - fields.data();
  sequences.ids_name_ = ids->name;
  sequences.ids_ = tensors.at(ids->name);
  sequences.documents_ = documents;
  sequences.document_leak_ = model.document_leak;
  sequences.FindCompanions(source, tensors, fields);
  ColumnReader reader(source);
  if (labels != fields.end()) {
    sequences.field_ = labels - fields.begin();
    sequences.has_stored_labels_ = tensors.contains(labels->name);
    sequences.labels_ = sequences.has_stored_labels_ ? tensors.at(labels->name) : sequences.ids_;
    sequences.ignored_ = labels->IgnoredValues();
    sequences.is_causal_ = IsCausal(options, model);
    sequences.shifts_ = must_shift || !sequences.has_stored_labels_;
    if (!sequences.has_stored_labels_) {
      sequences.notice_ = "there are no labels, so each token's is the next token";
    } else if (!options.labels) {
      sequences.ChooseShift(reader, model, sample);
    }
    if (documents && sequences.has_stored_labels_) sequences.NoteLabelsOfPadding(reader, sample);
  }
  if (sequences.unfollowed_.empty() && !documents) return sequences;
  sequences.Sample(sample, [&](int64_t first, int64_t count) {
    sequences.Read(reader, first, count, Array(DType::kInt64, {count, sequences.length()}).data());
    return true;
  });
  return sequences;
}

void Sequences::Read(ColumnReader& reader, int64_t first, int64_t count, std::byte* target) const {
  const Array values = reader.ReadInts(labels_ ? *labels_ : ids_, first, count);
  if (must_repeat_) RequireRepeats(reader, first, values);
  if (documents_ && labels_) {
    FollowDocuments(reader, first, values);
  } else if (shifts_) {
    Shift(reader, first, values);
  }
  for (const std::string& name : unfollowed_) RequireNoEffect(reader, name, first, values);
  std::copy_n(values.data(), values.bytes(), target);
}

void Sequences::FindUnmarkedPadding(ColumnReader& reader, int64_t first,
                                    DocumentPlaces& places) const {
  if (!labels_ || !documents_ || !documents_->positions || documents_->mask) return;
  const int64_t size = length();
  const Array stored(DType::kInt64, {std::ssize(places.starts) / size, size});
  Read(reader, first, stored.shape()[0], stored.data());
  const std::span labels = stored.values<int64_t>();
  for (int64_t end = size; end <= stored.size(); end += size) {
    const int64_t begin = end - size + places.starts[end - 1];
    const auto counts = [&](int64_t label) { return Counts(label); };
    if (std::none_of(labels.begin() + begin, labels.begin() + end, counts))
      std::fill(places.is_padding.begin() + begin, places.is_padding.begin() + end, true);
  }
}

bool Sequences::Counts(int64_t label) const { return std::ranges::count(ignored_, label) == 0; }

void Sequences::Sample(int64_t tokens, const Visitor& visit) const {
  const int64_t rows = ids_.shape[0];
  const int64_t run = CeilDiv(std::min(kTokensAtOnce, CeilDiv(tokens, int64_t{2})), length());
  const int64_t all = CeilDiv(rows, run);
  const int64_t taken = std::min(all, std::max<int64_t>(CeilDiv(tokens, run * length()), 2));
  for (int64_t i = 0; i < taken; ++i) {
    const int64_t first = run * (i + 1 == taken ? all - 1 : i * (all / taken));
    if (!visit(first, std::min(run, rows - first))) return;
  }
}

void Sequences::FindCompanions(const std::string& source, const Columns& tensors,
                               const std::vector<DataField>& fields) {
  for (const char* name : kCompanions) {
    const auto found = tensors.find(name);
    if (found == tensors.end()) continue;
    const Column& column = found->second;
    const bool is_followed = std::ranges::count(fields, name, &DataField::name) > 0 ||
                             (documents_ && found->first == kMaskTensor);
    if (!column.shape.empty() && column.shape[0] == ids_.shape[0] && column.RowSize() == length()) {
      companions_[name] = column;
      if (!is_followed) unfollowed_.emplace_back(name);
    } else if (!is_followed) {
      throw InputError(
          "{}: the model does not take '{}', and its shape, {}, is not that of '{}', so it may "
          "matter; leave it out if it does not",
          source, name, ToString(column.shape), ids_name_);
    }
  }
}

Sequences::Agreement Sequences::Compare(ColumnReader& reader, int64_t sample) const {
  Agreement agreement;
  const auto add = [&](int64_t first, int64_t count) {
    const Array id_rows = reader.ReadInts(ids_, first, count);
    const Array label_rows = reader.ReadInts(*labels_, first, count);
    const std::span ids = id_rows.values<int64_t>();
    const std::span labels = label_rows.values<int64_t>();
    for (int64_t i = 0, size = length(); i < labels.size(); ++i) {
      if (!Counts(labels[i])) continue;
      ++agreement.counted;
      agreement.repeats += labels[i] == ids[i];
      agreement.follows += (i + 1) % size == 0 || labels[i] == ids[i + 1];
    }
    return agreement.repeats == agreement.counted;
  };
  Sample(sample, add);
  if (agreement.counted > 0) return agreement;
  Sample(NumElements(ids_.shape) + 1,
         [&](int64_t first, int64_t count) { return add(first, count) && agreement.counted == 0; });
  return agreement;
}

void Sequences::ChooseShift(ColumnReader& reader, const ModelTraits& model, int64_t sample) {
  using enum ModelTraits::RepeatedLabels;
  if (model.repeated_labels == kKeep && !model.shifts_labels) return;
  const auto [counted, repeats, follows] = Compare(reader, sample);
  if (counted == 0) return;
  if (model.shifts_labels) {
    if (follows < counted || repeats == counted || ids_.RowSize() == 1) return;
    throw InputError(
        "{}: the labels are the next tokens already, and the model's own loss would shift them "
        "again; store each at its token's position, or pass `labels=keep`",
        reader.source());
  }
  if (repeats < counted) {
    if (repeats > 0.9 * counted && follows < counted) {
      notice_ = fmt::format(
          "nearly all labels repeat '{}', but not all, so each is the target at its own position; "
          "if they are stored as transformers has them, pass `labels=shift`",
          ids_name_);
    }
    return;
  }
  if (model.repeated_labels == kRefuse) {
    throw InputError(
        "{}: the labels repeat '{}', and the graph does not show whether the model is a causal "
        "language model. Pass `labels=shift` to learn each next token, as transformers does, or "
        "`labels=keep` to learn to copy the input",
        reader.source(), ids_name_);
  }
  shifts_ = must_repeat_ = true;
  notice_ = fmt::format(
      "the labels repeat '{}', as transformers has them, so they are shifted: each token's is the "
      "next token",
      ids_name_);
}

void Sequences::RequireRepeats(ColumnReader& reader, int64_t first, const Array& labels) const {
  const Array ids = reader.ReadInts(ids_, first, labels.shape()[0]);
  const std::span expected = ids.values<int64_t>();
  const std::span stored = labels.values<int64_t>();
  for (int64_t i = 0; i < stored.size(); ++i) {
    if (stored[i] == expected[i] || !Counts(stored[i])) continue;
    throw InputError(
        "{}: row {} has the label {} at the token {}, but the labels of other rows repeat '{}' and "
        "were shifted; store all rows alike, or pass `labels=shift` or `labels=keep`",
        reader.source(), first + i / length(), stored[i], expected[i], ids_name_);
  }
}

void Sequences::Shift(ColumnReader& reader, int64_t first, const Array& labels) const {
  const auto companion = [&](const char* name) {
    const auto found = companions_.find(name);
    return found == companions_.end()
               ? std::vector<int64_t>(labels.size(), 1)
               : reader.ReadInts(found->second, first, labels.shape()[0]).ToInts();
  };
  const std::vector<int64_t> mask = companion(kMaskTensor);
  const std::vector<int64_t> positions = companion(kPositionsTensor);
  const std::span values = labels.values<int64_t>();
  for (int64_t i = 0, size = length(); i < values.size(); ++i) {
    const int64_t next = i + 1;
    // A label that is stored for padding counts, as it does in transformers.
    const bool has_next = next % size != 0 && positions[next] != 0 &&
                          (mask[next] != 0 ? mask[i] != 0 : has_stored_labels_);
    values[i] = has_next ? values[next] : ignored_[0];
  }
}

void Sequences::FollowDocuments(ColumnReader& reader, int64_t first, const Array& labels) const {
  const DocumentPlaces places = documents_->Read(reader, first, labels.shape()[0]);
  const std::span values = labels.values<int64_t>();
  for (int64_t i = 0, size = length(); i < values.size(); ++i) {
    const int64_t target = shifts_ ? i + 1 : i;
    const bool ends = shifts_ && (target % size == 0 || places.starts[target] != places.starts[i]);
    values[i] = ends || places.is_padding[i] ? ignored_[0] : values[target];
  }
}

void Sequences::NoteLabelsOfPadding(ColumnReader& reader, int64_t sample) {
  if (!documents_->mask) return;
  bool found = false;
  Sample(sample, [&](int64_t first, int64_t count) {
    const std::vector<bool> is_padding = documents_->Read(reader, first, count).is_padding;
    const std::vector<int64_t> labels = reader.ReadInts(*labels_, first, count).ToInts();
    for (size_t i = 0; i < labels.size(); ++i) found |= is_padding[i] && Counts(labels[i]);
    return !found;
  });
  if (!found) return;
  notice_ += fmt::format("{}the labels of padding, where '{}' is 0, are left out of the loss",
                         notice_.empty() ? "" : "; ", kMaskTensor);
}

void Sequences::RequireNoEffect(ColumnReader& reader, const std::string& name, int64_t first,
                                const Array& labels) const {
  const bool picks_labels = name != kMaskTensor && name != kPositionsTensor && name != kTypes;
  if (picks_labels && !labels_) return;
  const int64_t size = length();
  const Array stored = reader.ReadInts(companions_.at(name), first, labels.shape()[0]);
  for (int64_t row = 0; row < labels.shape()[0]; ++row) {
    const std::span values = stored.values<int64_t>().subspan(row * size, size);
    const std::span targets = labels.values<int64_t>().subspan(row * size, size);
    // Under causal attention, nothing after the last label that counts reaches the loss.
    int64_t reach = size;
    while (is_causal_ && reach > 0 && !Counts(targets[reach - 1])) --reach;
    for (int64_t t = 0; t < reach; ++t) {
      const int64_t at = picks_labels && shifts_ ? t + 1 : t;
      if (picks_labels && !Counts(targets[t])) continue;
      if (values[at] == (name == kPositionsTensor ? t : name == kTypes ? 0 : 1)) continue;
      if (!document_leak_.empty() && (name == kMaskTensor || name == kPositionsTensor)) {
        throw InputError(
            "{}: row {} of '{}' holds {} at position {}, but this model cannot keep documents and "
            "padding apart: {}. Give each document a row of its own{}",
            reader.source(), first + row, name, values[at], at, document_leak_,
            is_causal_ ? ", padded on the right with labels of -100" : ", without padding");
      }
      const std::string_view remedy =
          picks_labels          ? "set those labels to -100, and leave it out"
          : !is_causal_         ? "export the model with that input"
          : name == kMaskTensor ? "set `documents` for a Hugging Face model, or else pad on the "
                                  "right, and give the padding labels of -100"
          : name == kPositionsTensor ? "set `documents` for a Hugging Face model, or else give "
                                       "each document a row of its own, from position 0"
                                     : "leave it out if it means nothing";
      throw InputError(
          "{}: row {} of '{}' holds {} at position {}, which would change the result, but the "
          "model takes no such input; {}",
          reader.source(), first + row, name, values[at], at, remedy);
    }
  }
}

}  // namespace partita
