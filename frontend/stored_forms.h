#pragma once

// Parameters that files of weights hold in another form, as they do a layer's experts.

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "frontend/model.h"
#include "frontend/same_values.h"
#include "io/safetensors.h"

namespace partita {

// A run along the first axis of a stored tensor, which has `total` rows.
struct StoredRows {
  std::string name;
  int64_t first = 0;
  int64_t count = 0;
  int64_t total = 0;
};

// One way to store a parameter.
struct StoredForm {
  std::string name;
  // If there are any, its first axis counts experts. Each has tensors of its own, named by `name`,
  // its number and an ending. Several endings stand for the parameter's second axis.
  std::vector<std::string> endings;
  // For each dimension of a stored tensor, the parameter's axes that it joins, outermost first.
  // With none, it is stored as it is.
  std::vector<std::vector<int>> dims;
  // In place of all that: the parameter is these runs, one after another.
  std::vector<StoredRows> pieces;

  bool IsPlain() const { return dims.empty() && pieces.empty(); }
  // These take the parameter's shape. The names are in the order of its elements.
  std::vector<std::string> TensorNames(const Shape& shape) const;
  Shape TensorShape(const Shape& shape) const;  // Not for pieces.
};

struct StoredForms {
  struct Parameter {
    Shape shape;
    std::vector<StoredForm> forms;  // The first is the one that is saved.
  };

  std::map<std::string, Parameter> parameters;
  std::string optional_prefix;            // A file may leave it out of any name.
  std::set<std::string> never_half;       // Parameters that are saved in float32 at the least.
  std::map<std::string, DType> integers;  // Tables that files hold in such a type.
  StoredArrays carried;  // The folder's tensors that are no parameter, but belong in a save.
  // Those of which parameters take rows. A save copies any other rows from here.
  std::map<std::string, LazyTensor> in_pieces;
  std::vector<std::string> code_files;  // The folder's own, which a converted graph is held to.
};

// Null if the parameter is stored as it is.
const StoredForms::Parameter* FormsOf(const Model& model, const std::string& parameter);

// A shard of a parameter, from the tensors that TensorNames lists. It reads only that shard.
// Neither this nor TensorInForm is for pieces.
Array ReadFromForm(const StoredForm& form, const std::vector<LazyTensor>& tensors,
                   const Shard& shard);

// The inverse: the tensor at `index` of those names. Only runs of its whole rows may be read.
LazyTensor TensorInForm(const StoredForm& form, int64_t index, const LazyTensor& parameter);

// Whether a user's glob matches a parameter's name, or the names that it has in some form. Throws
// InputError, naming `setting`, if it matches only some of the parameter's tensors.
bool NamesParameter(const std::string& glob, const Model& model, const std::string& parameter,
                    std::string_view setting);

}  // namespace partita
