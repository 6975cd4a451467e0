#include "io/stored_array.h"

#include <bit>
#include <cstddef>
#include <vector>

#include "io/array_reader.h"

namespace partita {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kWindowBytes = 1 << 20;

// Halves a box along its outermost dimension until it is one run of the file, or lies within a
// window that can be read whole, gaps included. So narrow columns cost few system calls.
void ReadBox(const StoredArray& stored, const InputFile& file, const StridedCopy& unsimplified,
             std::vector<std::byte>& window, std::byte* target) {
  StridedCopy box = Simplify(unsimplified);
  const int64_t size = SizeOf(stored.dtype);
  const int64_t offset = stored.offset + box.source_offset * size;
  int64_t reach = 1;
  for (size_t d = 0; d < box.extents.size(); ++d) {
    reach += (box.extents[d] - 1) * box.source_strides[d];
  }
  if (reach == NumElements(box.extents)) {
    file.ReadAt(offset, target + box.target_offset * size, reach * size);
  } else if (reach * size <= kWindowBytes) {
    window.resize(reach * size);
    file.ReadAt(offset, window.data(), reach * size);
    box.source_offset = 0;
    CopyOnHost(box, size, window.data(), target);
  } else {
    const int64_t extent = box.extents[0];
    const int64_t half = extent / 2;
    box.extents[0] = half;
    ReadBox(stored, file, box, window, target);
    box.extents[0] = extent - half;
    box.source_offset += half * box.source_strides[0];
    box.target_offset += half * box.target_strides[0];
    ReadBox(stored, file, box, window, target);
  }
}

template <typename Work>
auto NamingTensor(const StoredArray& stored, const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError("{} (it holds tensor '{}')", error.what(), stored.name);
  }
}

std::shared_ptr<const InputFile> Open(const StoredArray& stored) {
  return NamingTensor(stored, [&] { return std::make_shared<const InputFile>(stored.path); });
}

Array ReadFrom(const InputFile& file, const StoredArray& stored, const Shard& shard) {
  PARTITA_CHECK(NumElements(shard.GlobalShape()) == NumElements(stored.shape));
  RequireInFile(stored, file);
  Array local(stored.dtype, shard.LocalShape());
  std::vector<std::byte> window;
  if (local.size() > 0)
    NamingTensor(stored, [&] { ReadBox(stored, file, CopyOut(shard), window, local.data()); });
  // A file's booleans may be any byte, and an Array's are 0 or 1.
  if (stored.dtype == DType::kBool) {
    ConvertElements(local.data(), DType::kBool, local.data(), DType::kBool, local.size());
  }
  return local;
}

}  // namespace

void RequireInFile(const StoredArray& stored, const InputFile& file) {
  const int64_t bytes = NumElements(stored.shape) * SizeOf(stored.dtype);
  if (stored.offset < 0 || stored.offset > file.size() - bytes) {
    throw InputError(
        "{}: is cut short: tensor '{}' takes {} bytes from byte {}, and the file has {}; copy it "
        "again",
        stored.path, stored.name, bytes, stored.offset, file.size());
  }
}

Array ReadShard(const StoredArray& stored, const Shard& shard) {
  return ReadFrom(*Open(stored), stored, shard);
}

Array ArrayReader::Read(const StoredArray& stored, const Shard& shard) {
  // Only ONNX with a file for each tensor has more, and no save writes to those.
  constexpr size_t kMostOpen = 256;
  std::unique_lock lock(mutex_);
  const auto known = files_.find(stored.path);
  std::shared_ptr<const InputFile> file = known != files_.end() ? known->second : Open(stored);
  lock.unlock();
  const Array values = ReadFrom(*file, stored, shard);
  lock.lock();
  if (files_.size() < kMostOpen) files_.emplace(stored.path, std::move(file));
  return values;
}

Array ReadArray(const StoredArray& stored) { return ReadShard(stored, Shard::Whole(stored.shape)); }

}  // namespace partita
