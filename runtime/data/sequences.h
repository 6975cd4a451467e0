#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runtime/data/column.h"
#include "runtime/data/dataset.h"
#include "runtime/data/documents.h"

namespace partita {

// Rows of token ids, under transformers' conventions: labels that repeat the ids stand for the next
// tokens, and a mask or positions that the model does not take must not matter to the loss.
class Sequences {
 public:
  // The ids' tensor, if `field` is the labels and the ids may stand in for them; else the end.
  static Columns::const_iterator IdsAsLabels(const DataField& field, const Columns& tensors,
                                             const std::vector<DataField>& fields,
                                             const DataOptions& options, const ModelTraits& model);

  // Nothing if the tensors serve as they are. It decides by about `sample` tokens from all over
  // them, and refuses now what is wrong there. Their shapes must fit the fields. `documents` are
  // given if the model follows them.
  static std::optional<Sequences> Of(const std::string& source, const Columns& tensors,
                                     const std::vector<DataField>& fields,
                                     const std::optional<Documents>& documents,
                                     const DataOptions& options, const ModelTraits& model,
                                     int64_t sample);

  // The field that is read through this: the labels if each token has one, and else the ids.
  size_t field() const { return field_; }
  // What the user should know of how the labels are read, if anything.
  const std::string& notice() const { return notice_; }

  // Writes that field's rows as int64. Throws InputError for a row that would be misread.
  void Read(ColumnReader& reader, int64_t first, int64_t count, std::byte* target) const;
  // In rows with positions and no mask, a last document that has no label is padding.
  void FindUnmarkedPadding(ColumnReader& reader, int64_t first, DocumentPlaces& places) const;

 private:
  struct Agreement;
  using Visitor = std::function<bool(int64_t first, int64_t count)>;

  int64_t length() const { return ids_.RowSize(); }
  bool Counts(int64_t label) const;
  // Calls `visit` for runs of rows with about `tokens` in all, until it returns false.
  void Sample(int64_t tokens, const Visitor& visit) const;

  void FindCompanions(const std::string& source, const Columns& tensors,
                      const std::vector<DataField>& fields);
  Agreement Compare(ColumnReader& reader, int64_t sample) const;
  void ChooseShift(ColumnReader& reader, const ModelTraits& model, int64_t sample);
  void RequireRepeats(ColumnReader& reader, int64_t first, const Array& labels) const;
  void Shift(ColumnReader& reader, int64_t first, const Array& labels) const;
  void FollowDocuments(ColumnReader& reader, int64_t first, const Array& labels) const;
  void NoteLabelsOfPadding(ColumnReader& reader, int64_t sample);
  void RequireNoEffect(ColumnReader& reader, const std::string& name, int64_t first,
                       const Array& labels) const;

  size_t field_ = 0;
  std::string ids_name_;
  Column ids_;
  std::optional<Column> labels_;  // If each token has one. It is the ids' where none is stored.
  std::vector<int64_t> ignored_;
  bool has_stored_labels_ = false;
  bool is_causal_ = false;
  bool shifts_ = false;
  bool must_repeat_ = false;  // The shift was chosen because the sample's labels repeat its ids.
  std::optional<Documents> documents_;
  Columns companions_;                   // Masks, positions and the like.
  std::vector<std::string> unfollowed_;  // Those of them that the model does not take.
  std::string document_leak_;
  std::string notice_;
};

}  // namespace partita
