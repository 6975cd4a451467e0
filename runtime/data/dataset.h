#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/array.h"

namespace partita {

// One tensor that each row of the data must supply.
struct DataField {
  // Worked out from the data's `position_ids` and `attention_mask`, if it has either.
  enum class Derived : uint8_t {
    kNo,
    kPosition,       // Of each token, in its document.
    kDocumentStart,  // The place in the row of its document's first token.
    kIsReal,         // A bool for each token, which is false for padding.
  };

  std::string name;
  DType dtype = DType::kFloat32;  // The graph's.
  Shape row_shape;
  std::optional<int64_t> limit;  // Of ids or class labels: each is from 0 to one below this.
  bool is_labels = false;
  // Values that stand for no label, and may lie outside the limit. For labels, -100 by default.
  std::vector<int64_t> ignored;
  Derived derived = Derived::kNo;

  std::vector<int64_t> IgnoredValues() const {
    return ignored.empty() && is_labels ? std::vector<int64_t>{-100} : ignored;
  }
};

struct DataOptions {
  // kShift: each token's target is the label at the next position. kKeep: the one at its own.
  enum class Labels : uint8_t { kShift, kKeep };

  std::optional<DType> token_type;  // Of token files that do not say; kUInt16 by default.
  std::optional<Labels> labels;     // By default, the labels and the model decide.
};

// What the reading of tokens depends on, beside the fields.
struct ModelTraits {
  // What to do with labels that repeat the ids.
  enum class RepeatedLabels : uint8_t { kKeep, kShift, kRefuse };

  RepeatedLabels repeated_labels = RepeatedLabels::kKeep;
  bool is_causal = false;      // No token's output depends on a later token.
  bool shifts_labels = false;  // Its own loss does, as transformers' do.
  bool moves_labels = false;   // Its own loss cuts or reorders them in some other way.
  std::string tokenizer;       // One of its tokenizer's files, if it has any.
  std::string document_leak;   // Why it cannot keep the documents of a row apart, if that is known.
};

// The shapes in the first safetensors file among `files`; none if all are token files.
std::map<std::string, Shape> PeekDataShapes(const std::vector<std::string>& files);

// Whether any of the files has positions or a mask.
bool MarksDocuments(const std::vector<std::string>& files);

// Numbered rows of data. Copies are cheap, and any number of threads may read at once.
class Dataset {
 public:
  // The rows of the files in turn: ".bin", ".npy" and ".txt" are tokens, any other is safetensors.
  // Checks names, types and shapes, a sample of the rows of tokens, and that there is a label.
  // Throws InputError, naming the file.
  Dataset(const std::vector<std::string>& files, std::vector<DataField> fields,
          const DataOptions& options = {}, const ModelTraits& model = {});

  // Random rows, each a function of its number and the seed: indices within their limit, normal
  // floats, and 1 for other integers and booleans, which are usually masks.
  static Dataset Synthetic(std::vector<DataField> fields, int64_t rows, uint64_t seed);

  // Rows that are in memory: an array for each field, under its name, as a file would hold them.
  // It shares their storage.
  static Dataset InMemory(const std::map<std::string, Array>& arrays, std::vector<DataField> fields,
                          const ModelTraits& model = {});

  int64_t rows() const { return rows_; }
  const std::vector<DataField>& fields() const { return fields_; }
  // What the user should know of how the files are read.
  const std::vector<std::string>& notices() const { return notices_; }

  // [rows.size(), row shape...] in the field's type. Throws InputError, with the file, the row
  // and the value, for an index outside the field's limit or a row that would be misread.
  Array Read(std::string_view field, std::span<const int64_t> rows) const;

  // The tokens of these rows that lie in a document with a label, which leaves out padding.
  // Nothing if the fields know of no documents.
  std::optional<int64_t> RealTokens(std::span<const int64_t> rows) const;

 private:
  // Fills the array with these rows of the field with this index.
  using Source = std::function<void(size_t, std::span<const int64_t>, const Array&)>;

  Dataset() = default;

  std::vector<DataField> fields_;
  int64_t rows_ = 0;
  Source source_;
  std::vector<std::string> notices_;
};

}  // namespace partita
