#include "frontend/onnx/proto_file.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <functional>
#include <limits>
#include <tuple>

#include "frontend/onnx/size_limits.h"
#include "frontend/onnx/text_syntax.h"
#include "io/file.h"

namespace partita::frontend {
namespace {

namespace io = google::protobuf::io;
using Wire = google::protobuf::internal::WireFormatLite;

constexpr int kMaxKeptBytes = 1024;

class FileSource : public io::CopyingInputStream {
 public:
  explicit FileSource(const InputFile& file) : file_(file) {}

  int Read(void* buffer, int size) override {
    const int64_t offset = position_;
    const int count = Skip(size);
    file_.ReadAt(offset, buffer, count);
    return count;
  }

  int Skip(int count) override {
    count = std::min<int64_t>(count, file_.size() - position_);
    position_ += count;
    return count;
  }

 private:
  const InputFile& file_;
  int64_t position_ = 0;
};

// Merges a message into `rest`, except that `read` consumes each occurrence of one
// length-delimited field. False if the bytes are malformed.
bool ReadAround(io::CodedInputStream& input, int field, google::protobuf::MessageLite& rest,
                const std::function<bool(int size)>& read) {
  std::string others;
  {
    io::StringOutputStream sink(&others);
    io::CodedOutputStream output(&sink);
    while (input.BytesUntilLimit() > 0) {
      const uint32_t tag = input.ReadTag();
      if (tag != Wire::MakeTag(field, Wire::WIRETYPE_LENGTH_DELIMITED)) {
        if (!Wire::SkipField(&input, tag, &output)) return false;
        continue;
      }
      int size = 0;
      if (!input.ReadVarintSizeAsInt(&size) || size > input.BytesUntilLimit()) return false;
      const io::CodedInputStream::Limit outer = input.PushLimit(size);
      if (!read(size)) return false;
      input.PopLimit(outer);
    }
  }
  return rest.MergeFromString(others);
}

bool Parse(const InputFile& file, ProtoFile& parsed) {
  FileSource source(file);
  io::CopyingInputStreamAdaptor stream(&source);
  io::CodedInputStream input(&stream);
  std::ignore = input.PushLimit(file.size());
  const auto read_initializer = [&](int) {
    onnx::TensorProto& tensor = *parsed.model.mutable_graph()->add_initializer();
    std::optional<ByteRange>& skipped = parsed.skipped.emplace_back();
    return ReadAround(input, onnx::TensorProto::kRawDataFieldNumber, tensor, [&](int size) {
      if (size <= kMaxKeptBytes) return input.ReadString(tensor.mutable_raw_data(), size);
      skipped = {input.CurrentPosition(), size};
      return input.Skip(size);
    });
  };
  return ReadAround(input, onnx::ModelProto::kGraphFieldNumber, parsed.model, [&](int) {
    return ReadAround(input, onnx::GraphProto::kInitializerFieldNumber,
                      *parsed.model.mutable_graph(), read_initializer);
  });
}

// Refuses the files that are commonly mistaken for a model, each with its remedy.
void RefuseLookalikes(const InputFile& file) {
  const std::string& path = file.path();
  std::string head(std::min<int64_t>(file.size(), 64), '\0');
  file.ReadAt(0, head.data(), head.size());
  if (head.empty()) throw InputError("{}: the file is empty; export or download it again", path);
  if (head.starts_with("version https://git-lfs")) {
    throw InputError("{}: this is a Git LFS pointer, not the model; run `git lfs pull`", path);
  }
  if (head.starts_with("\x1f\x8b")) {
    throw InputError("{}: this is a gzip archive; unpack it with gunzip", path);
  }
  if (head.starts_with("PK\x03\x04")) {
    throw InputError("{}: this is a zip archive, as torch.save writes; use torch.onnx.export",
                     path);
  }
  if (file.size() > std::numeric_limits<int>::max()) {
    throw InputError("{}: an ONNX file must be under 2 GiB; export it with external data", path);
  }
}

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

ProtoFile ReadProtoFile(const std::string& path) {
  const InputFile file(path);
  RefuseLookalikes(file);
  ProtoFile parsed{path};
  const bool is_text = HasExtension(path, ".onnxtxt");
  if (is_text) {
    parsed.model = ReadTextSyntax(path);
    parsed.skipped.resize(parsed.model.graph().initializer_size());
  }
  if (!(is_text || Parse(file, parsed)) || parsed.model.graph().output().empty() ||
      parsed.model.opset_import().empty()) {
    throw InputError("{}: not an ONNX model, or cut short; export or download it again", path);
  }
  return parsed;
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
