#include "frontend/onnx/proto_file.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <tuple>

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

}  // namespace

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

}  // namespace partita::frontend
