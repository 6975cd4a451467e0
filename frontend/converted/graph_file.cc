#include "frontend/converted/graph_file.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

#include "frontend/hf/config.h"
#include "frontend/hf/token_shape.h"
#include "frontend/needs_conversion.h"
#include "frontend/onnx/size_limits.h"
#include "frontend/weight_files.h"
#include "io/file.h"
#include "io/json.h"

namespace partita::converted {
namespace {

using Json = nlohmann::json;

constexpr int64_t kMaxCodeBytes = 16 << 20;

// They do not shape the graph, and a save rewrites most of them.
constexpr auto kIdleKeys = std::to_array<const char*>(
    {"_name_or_path", "dtype", "num_mtp_layers", "num_nextn_predict_layers", "quantization_config",
     "torch_dtype", "transformers_version", "transformers_weights", "use_cache"});

Json WithoutIdleKeys(Json settings) {
  if (!settings.is_object()) return settings;
  for (const char* key : kIdleKeys) settings.erase(key);
  for (Json& value : settings) value = WithoutIdleKeys(value);
  return settings;
}

// The first that the two do not agree on, such as "rope_parameters.factor". They must differ.
std::string ChangedKey(const Json& before, const Json& now) {
  for (const Json* side : {&before, &now}) {
    for (const auto& [key, value] : side->items()) {
      if (!before.contains(key) || !now.contains(key)) return key;
      if (before[key] == now[key]) continue;
      const bool nests = before[key].is_object() && now[key].is_object();
      return nests ? key + "." + ChangedKey(before[key], now[key]) : key;
    }
  }
  return "";
}

void RequireFits(bool fits, const ParameterNote& parameter, const char* what) {
  if (!fits) throw InputError("'{}' has {} that does not fit its shape", parameter.name, what);
}

// Each axis must be in one place: a number in the name, an ending, or a dimension.
bool PlacesEachAxis(const StoredForm& form, const Shape& shape) {
  if (form.dims.empty()) return form.endings.empty();
  std::vector<int64_t> axes;
  if (!form.endings.empty()) axes.push_back(0);
  if (form.endings.size() > 1) {
    if (shape.size() < 2 || shape[1] != std::ssize(form.endings)) return false;
    axes.push_back(1);
  }
  for (const std::vector<int>& dim : form.dims) axes.insert(axes.end(), dim.begin(), dim.end());
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end() || axes.empty() || axes.front() < 0 ||
      axes.back() >= std::ssize(shape)) {
    return false;
  }
  // One of extent 1 needs no place.
  int64_t elements = 1;
  for (const int64_t axis : axes) elements *= shape[axis];
  return elements == NumElements(shape);
}

bool CoversRows(const std::vector<StoredRows>& pieces, const Shape& shape) {
  if (shape.empty()) return false;
  int64_t left = shape[0];
  for (const StoredRows& piece : pieces) {
    if (piece.count < 1 || piece.count > left || piece.first < 0 || piece.total < piece.count ||
        piece.first > piece.total - piece.count) {
      return false;
    }
    left -= piece.count;
  }
  return left == 0;
}

StoredForm ReadForm(const Json& note, const ParameterNote& parameter) {
  const Shape& shape = parameter.shape;
  StoredForm form;
  if (note.contains("pieces")) {
    for (const Json& piece : note["pieces"]) {
      const auto rows = piece.at(1).get<int64_t>();
      form.pieces.push_back({piece.at(0).get<std::string>(), 0, rows, rows});
    }
  } else if (note.contains("rows")) {
    form.pieces.push_back({note.at("name").get<std::string>(), note["rows"].at(0).get<int64_t>(),
                           shape.empty() ? 0 : shape[0], note["rows"].at(1).get<int64_t>()});
  } else {
    form.name = note.at("name").get<std::string>();
    form.endings = note.value("endings", form.endings);
    form.dims = note.value("dims", form.dims);
    RequireFits(PlacesEachAxis(form, shape), parameter, "a stored form");
    return form;
  }
  RequireFits(CoversRows(form.pieces, shape), parameter, "a stored form");
  return form;
}

void ReadStart(const Json& note, ParameterNote& parameter) {
  if (note.contains("values")) {
    const auto values = note["values"].get<std::vector<double>>();
    RequireFits(std::ssize(values) == NumElements(parameter.shape), parameter, "a start");
    parameter.first_values = Array::FromDoubles(parameter.shape, values, DType::kFloat32);
    return;
  }
  parameter.start = {.mean = note.value("mean", 0.0),
                     .deviation = note.value("deviation", 0.0),
                     .is_uniform = note.value("uniform", false)};
  if (note.value("zero_row", Json()).is_null()) return;
  RequireFits(!parameter.shape.empty(), parameter, "a start");
  parameter.start->zero_row = note["zero_row"].get<int64_t>();
}

ParameterNote ReadParameter(const DeclaredInput& input, DType dtype, const Json& note) {
  ParameterNote parameter{.name = input.name, .dtype = dtype};
  for (const DeclaredDim& dim : input.dims) {
    if (dim.extent.value_or(0) < 1) throw InputError("'{}' has no fixed size", input.name);
    parameter.shape.push_back(*dim.extent);
  }
  frontend::RequireSaneShape(parameter.shape);
  parameter.trained = IsFloat(dtype) && note.value("trained", true);
  parameter.never_half = note.value("float32", false);
  parameter.adapted = note.value("adapted", true);
  parameter.module = note.value("module", "");
  parameter.tied = note.value("tied", parameter.tied);
  for (const Json& form : note.value("forms", Json::array()))
    parameter.forms.push_back(ReadForm(form, parameter));
  if (const Json start = note.value("start", Json()); !start.is_null()) ReadStart(start, parameter);
  return parameter;
}

void ReadInputs(const Json& parameters, GraphFile& file) {
  bool has_tokens = false;
  for (size_t i = 0; i < file.onnx.inputs.size(); ++i) {
    const DeclaredInput& input = file.onnx.inputs[i];
    const DType dtype = file.onnx.input_types[i];
    if (parameters.contains(input.name)) {
      file.parameters.push_back(ReadParameter(input, dtype, parameters[input.name]));
      continue;
    }
    has_tokens |= input.name == hf::kTokensInput;
    if ((input.name != hf::kTokensInput && input.name != kPositionsInput &&
         input.name != kDocumentStartsInput) ||
        input.dims.size() != 2 || dtype != DType::kInt64) {
      throw InputError("its input '{}' is neither a parameter nor about the tokens", input.name);
    }
    if (const std::optional<int64_t> fixed = input.dims[1].extent)
      file.least_sequence = file.most_sequence = *fixed;
  }
  if (!has_tokens || file.onnx.graph.outputs.size() != 1)
    throw InputError("it must lead from '{}' to one output", hf::kTokensInput);
  if (file.least_sequence < 1 || file.least_sequence > file.most_sequence)
    throw InputError("it is for no length of sequence");
}

const std::string& Metadata(const GraphFile& file, const std::string& key) {
  const auto found = file.onnx.metadata.find(key);
  if (found == file.onnx.metadata.end()) throw InputError("it lacks the metadata '{}'", key);
  return found->second;
}

// Each of these throws InputError with the reason why the graph may not be used.

void RequireSameConfig(const std::string& config_path, const Json& config, GraphFile& file) {
  const Json now = WithoutIdleKeys(config);
  const Json before =
      WithoutIdleKeys(hf::ParseConfig(Metadata(file, "partita.config"), "its config"));
  if (before != now) {
    throw InputError("\"{:.200}\" in {} has changed since it was converted",
                     ChangedKey(before, now), config_path);
  }
  file.identity = before.dump();
}

void RequireSameCode(const std::string& config_path, const Json& code, GraphFile& file) {
  const auto plain = [](std::string text) {
    if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
    std::erase(text, '\r');
    return text;
  };
  for (const auto& [name, text] : code.items()) {
    const std::string path = PathBeside(config_path, name);
    const std::string before = plain(text.get<std::string>());
    if (plain(ReadTextFile(path, kMaxCodeBytes)) != before)
      throw InputError("{} has changed since it was converted", path);
    file.code_files.push_back(name);
    file.identity += before;
  }
}

void ReadNotes(const std::string& config_path, const Json& config, GraphFile& file) {
  if (const std::string& version = Metadata(file, frontend::kConvertedVersion); version != kVersion)
    throw InputError("it is of version {:.20}, and this partita reads {}", version, kVersion);
  RequireSameConfig(config_path, config, file);
  const Json notes = ParseJsonObject(Metadata(file, "partita.model"), "its notes");
  try {
    RequireSameCode(config_path, notes.value("code", Json::object()), file);
    file.prefix = notes.value("prefix", "");
    file.document_leak = notes.at("documents").get<std::string>();
    if (const Json most = notes.value("documents_up_to", Json()); !most.is_null())
      file.most_packed_sequence = most.get<int64_t>();
    file.is_causal = notes.value("causal", true);
    file.balance_loss = notes.value("balance_loss", 0.0);
    file.float32_nodes = notes.value("float32", file.float32_nodes);
    file.warnings = notes.value("warnings", file.warnings);
    if (const Json range = notes.value("sequences", Json()); !range.is_null()) {
      file.least_sequence = range.at(0).get<int64_t>();
      if (!range.at(1).is_null()) file.most_sequence = range[1].get<int64_t>();
    }
    ReadInputs(notes.at("parameters"), file);
  } catch (const Json::exception& error) {
    throw InputError("its notes are damaged: {:.200}", error.what());
  }
}

std::string DescribeSequences(const GraphFile& file, int64_t wanted) {
  if (file.least_sequence == file.most_sequence) return fmt::to_string(file.most_sequence);
  return wanted < file.least_sequence ? fmt::format("at least {}", file.least_sequence)
                                      : fmt::format("at most {}", file.most_sequence);
}

}  // namespace

GraphFile ReadGraphFile(const std::string& path, const std::string& config_path,
                        std::optional<int64_t> sequence) {
  const Json config = hf::ReadConfig(config_path);
  const std::string folder = FolderOf(config_path);
  GraphFile file;
  try {
    file.onnx = frontend::ReadOnnxModel(path);
  } catch (const InputError& error) {
    const std::string_view message = error.what();
    // Its own remedy is for an export.
    throw NeedsConversion(message.substr(0, message.rfind("; ")), folder, sequence);
  }
  try {
    ReadNotes(config_path, config, file);
  } catch (const InputError& error) {
    throw NeedsConversion(fmt::format("{}: cannot be used, as {}", path, error.what()), folder,
                          sequence);
  }
  if (sequence && (*sequence < file.least_sequence || *sequence > file.most_sequence)) {
    throw NeedsConversion(fmt::format("{}: is for sequences of {}, not {}", path,
                                      DescribeSequences(file, *sequence), *sequence),
                          folder, sequence, /*is_for_sequence=*/true);
  }
  return file;
}

}  // namespace partita::converted
