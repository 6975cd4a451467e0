#include "frontend/onnx/tensor_proto.h"

#include <charconv>
#include <cstring>

#include "frontend/onnx/size_limits.h"
#include "io/file.h"

namespace partita::frontend {
namespace {

int64_t ParseCount(const onnx::StringStringEntryProto& entry) {
  const std::string& text = entry.value();
  int64_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || end != text.data() + text.size() || count < 0 ||
      count > int64_t{1} << 60) {
    throw InputError("its external {} is '{}', not a count of bytes", entry.key(), text);
  }
  return count;
}

void RequireBytes(const StoredArray& stored, int64_t bytes) {
  const int64_t needed = NumElements(stored.shape) * SizeOf(stored.dtype);
  if (bytes != needed) {
    throw InputError("it holds {} bytes, but {} takes {}", bytes,
                     ToString(TensorType{stored.dtype, stored.shape}), needed);
  }
}

void LocateExternal(const onnx::TensorProto& proto, const std::string& path, StoredArray& stored) {
  for (const onnx::StringStringEntryProto& entry : proto.external_data()) {
    if (entry.key() == "location") stored.path = PathBeside(path, entry.value());
    if (entry.key() == "offset") stored.offset = ParseCount(entry);
    if (entry.key() == "length") RequireBytes(stored, ParseCount(entry));
  }
  if (stored.path.empty()) throw InputError("its external data has no location");
}

// ONNX widens small elements to their field's type, and 16-bit floats are stored as their bits, so
// an element is the low bytes of its entry.
template <typename Field>
Array FromField(const StoredArray& stored, const Field& field) {
  const int64_t width = SizeOf(stored.dtype);
  RequireBytes(stored, field.size() * width);
  Array array(stored.dtype, stored.shape);
  for (int i = 0; i < field.size(); ++i) std::memcpy(array.data() + i * width, &field[i], width);
  return array;
}

Array InlineValues(const onnx::TensorProto& proto, const StoredArray& stored) {
  if (proto.has_raw_data()) {
    RequireBytes(stored, proto.raw_data().size());
    Array array(stored.dtype, stored.shape);
    ConvertElements(proto.raw_data().data(), stored.dtype, array.data(), stored.dtype,
                    array.size());
    return array;
  }
  switch (stored.dtype) {
    case DType::kFloat32: return FromField(stored, proto.float_data());
    case DType::kFloat64: return FromField(stored, proto.double_data());
    case DType::kInt64: return FromField(stored, proto.int64_data());
    case DType::kUInt32:
    case DType::kUInt64: return FromField(stored, proto.uint64_data());
    case DType::kBool: {
      const StoredArray numbers{.dtype = DType::kInt32, .shape = stored.shape};
      return FromField(numbers, proto.int32_data()).CastTo(DType::kBool);
    }
    default: return FromField(stored, proto.int32_data());
  }
}

}  // namespace

DType DTypeFromOnnx(int64_t data_type) {
  using Proto = onnx::TensorProto;
  switch (data_type) {
    case Proto::FLOAT16: return DType::kFloat16;
    case Proto::BFLOAT16: return DType::kBFloat16;
    case Proto::FLOAT: return DType::kFloat32;
    case Proto::DOUBLE: return DType::kFloat64;
    case Proto::INT8: return DType::kInt8;
    case Proto::INT16: return DType::kInt16;
    case Proto::INT32: return DType::kInt32;
    case Proto::INT64: return DType::kInt64;
    case Proto::UINT8: return DType::kUInt8;
    case Proto::UINT16: return DType::kUInt16;
    case Proto::UINT32: return DType::kUInt32;
    case Proto::UINT64: return DType::kUInt64;
    case Proto::BOOL: return DType::kBool;
    default:
      throw InputError("element type {} is not supported; export with float32, int64 and bool",
                       Proto::DataType_IsValid(data_type)
                           ? std::string(Proto::DataType_Name(data_type))
                           : std::to_string(data_type));
  }
}

OnnxTensor TensorFromProto(const onnx::TensorProto& proto, const std::string& path,
                           std::optional<ByteRange> skipped) try {
  OnnxTensor tensor;
  StoredArray& stored = tensor.stored;
  stored.name = proto.name();
  stored.dtype = DTypeFromOnnx(proto.data_type());
  stored.shape.assign(proto.dims().begin(), proto.dims().end());
  RequireSaneShape(stored.shape);
  if (proto.data_location() == onnx::TensorProto::EXTERNAL) {
    LocateExternal(proto, path, stored);
  } else if (skipped) {
    RequireBytes(stored, skipped->size);
    stored.path = path;
    stored.offset = skipped->offset;
  } else {
    tensor.values = InlineValues(proto, stored);
  }
  return tensor;
} catch (const InputError& error) {
  throw InputError("tensor '{}': {}", proto.name(), error.what());
}

}  // namespace partita::frontend
