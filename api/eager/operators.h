#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "api/eager/tensor.h"
#include "graph/attributes.h"

namespace partita::eager {

// The elements of integer tensors, in a row. The tensors stay on their devices.
std::vector<int64_t> IntsOf(const std::vector<Tensor>& tensors);

// An operator's attributes. Integers may also come as tensors or arrays: one without dimensions
// gives a number, and any other, or a list of them, gives a list.
class Arguments : public Attributes {
 public:
  struct Argument {
    Argument(std::string key, Value given) : name(std::move(key)), value(std::move(given)) {}
    Argument(std::string key, const Array& integers);
    Argument(std::string key, const Tensor& integers)
        : Argument(std::move(key), integers.ToArray()) {}
    Argument(std::string key, const std::vector<Tensor>& integers)
        : Argument(std::move(key), Value(IntsOf(integers))) {}

    std::string name;
    Value value;
  };

  Arguments() = default;
  Arguments(Attributes attributes) : Attributes(std::move(attributes)) {}
  Arguments(std::initializer_list<Argument> arguments);
};

// Runs a registered operator at once on `device`, by default the current one. The inputs move
// there, and the outputs live there; those of a view, such as Reshape, share the input's storage.
// Throws InputError and OutOfMemory.
std::vector<Tensor> ApplyMany(std::string_view op, std::span<const Tensor> inputs,
                              const Arguments& arguments = {},
                              const std::optional<Device>& device = {});
inline std::vector<Tensor> ApplyMany(std::string_view op, std::initializer_list<Tensor> inputs,
                                     const Arguments& arguments = {},
                                     const std::optional<Device>& device = {}) {
  return ApplyMany(op, std::span(inputs.begin(), inputs.size()), arguments, device);
}

// The same, for an operator with one output.
Tensor Apply(std::string_view op, std::span<const Tensor> inputs, const Arguments& arguments = {},
             const std::optional<Device>& device = {});
inline Tensor Apply(std::string_view op, std::initializer_list<Tensor> inputs,
                    const Arguments& arguments = {}, const std::optional<Device>& device = {}) {
  return Apply(op, std::span(inputs.begin(), inputs.size()), arguments, device);
}

}  // namespace partita::eager
