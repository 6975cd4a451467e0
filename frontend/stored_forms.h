#pragma once

// Parameters that files of weights hold in another form, as they do a layer's experts.

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "frontend/model.h"
#include "frontend/same_values.h"

namespace partita {

// One way to store a parameter whose first axis counts experts.
struct StoredForm {
  std::string name;
  // If there are any, each expert has tensors of its own, named by `name`, its number and an
  // ending. Several endings stand for the parameter's second axis.
  std::vector<std::string> endings;
  // For each dimension of a stored tensor, the parameter's axes that it joins, outermost first.
  std::vector<std::vector<int>> dims;

  // These take the parameter's shape. The names are in the order of its elements.
  std::vector<std::string> TensorNames(const Shape& shape) const;
  Shape TensorShape(const Shape& shape) const;
};

struct StoredForms {
  struct Parameter {
    Shape shape;
    std::vector<StoredForm> forms;  // The first is the one that is saved.
  };

  std::map<std::string, Parameter> parameters;
  std::string optional_prefix;       // A file may leave it out of any name.
  std::set<std::string> never_half;  // Parameters that are saved in float32 at the least.
};

// Null if the parameter is stored as it is.
const StoredForms::Parameter* FormsOf(const Model& model, const std::string& parameter);

// A shard of a parameter, from the tensors that TensorNames lists. It reads only that shard.
Array ReadFromForm(const StoredForm& form, const std::vector<LazyTensor>& tensors,
                   const Shard& shard);

// The inverse: the tensor at `index` of those names. Only runs of its whole rows may be read.
LazyTensor TensorInForm(const StoredForm& form, int64_t index, const LazyTensor& parameter);

// Whether a user's glob matches a parameter's name, or the names that it has in some form. Throws
// InputError, naming `setting`, if it matches only some of the parameter's tensors.
bool NamesParameter(const std::string& glob, const Model& model, const std::string& parameter,
                    std::string_view setting);

}  // namespace partita
