#include "engine/core/tensor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "engine/core/versioned_struct.h"
#include "runtime/nccl_api.h"

namespace laneway {
namespace {

constexpr unsigned kAllocatedMagic = 0xBEEFBEEF;
// No machine maps more, and sums of such sizes cannot overflow.
constexpr size_t kMaxTensorBytes = size_t{1} << 48;

struct DtypeFacts {
  const char* name;
  size_t bytes;
};
constexpr std::array<DtypeFacts, 13> kDtypes{{{"int8", 1},
                                              {"uint8", 1},
                                              {"int32", 4},
                                              {"uint32", 4},
                                              {"int64", 8},
                                              {"uint64", 8},
                                              {"fp16", 2},
                                              {"fp32", 4},
                                              {"fp64", 8},
                                              {"bf16", 2},
                                              {"e4m3", 1},
                                              {"e5m2", 1},
                                              {"fp4x2", 1}}};

std::string dtypeName(unsigned dtype) { return dtype < kDtypes.size() ? kDtypes[dtype].name : std::to_string(dtype); }

struct AllocatedDescriptor : ncclEpTensor_t {
  std::vector<size_t> ownSizes;
};

}  // namespace

Tensor::Tensor(const char* name, const ncclEpTensor_t* given, unsigned rank,
               std::initializer_list<ncclDataType_t> dtypes)
    : name_(name) {
  require(given != nullptr, "{} is NULL, but it is required.", name);
  require(given->size >= NCCL_EP_TENSOR_V1_SIZE &&
              (given->magic == NCCL_EP_TENSOR_MAGIC || given->magic == kAllocatedMagic),
          "{} has a wrong size or magic. Start from NCCL_EP_TENSOR_INIT or ncclEpTensorAlloc.", name);
  std::memcpy(&descriptor_, given, sizeof(descriptor_));
  require(descriptor_.ndim == rank || rank == kAnyRank, "{} has {} dimensions, but it must have {}.", name,
          descriptor_.ndim, rank);
  require(descriptor_.sizes != nullptr, "{}.sizes is NULL.", name);
  const unsigned dtype = enumBits(descriptor_.datatype);
  require(dtypes.size() != 0 || dtype < kDtypes.size(), "{} has dtype {}, which is unknown.", name, dtype);
  if (dtypes.size() != 0 && std::ranges::none_of(dtypes, [&](unsigned allowed) { return allowed == dtype; })) {
    std::vector<std::string> names;
    for (const unsigned allowed : dtypes) names.push_back(dtypeName(allowed));
    fail(ncclInvalidArgument, "{} has dtype {}, but it must be {}.", name, dtypeName(dtype), fmt::join(names, " or "));
  }
}

size_t bytesOf(ncclDataType_t dtype) { return kDtypes[dtype].bytes; }

// The stride of a dimension with one entry means nothing, so it becomes the dense one.
void Tensor::setStrides(const size_t* strides) {
  if (strides == nullptr || bytes() == 0) return;
  std::array<size_t, 3> kept{};
  bool dense = true;
  for (size_t axis = descriptor_.ndim, usual = 1; axis-- != 0; usual *= descriptor_.sizes[axis]) {
    kept[axis] = descriptor_.sizes[axis] == 1 ? usual : strides[axis];
    require(kept[axis] <= kMaxTensorBytes / elementBytes() / descriptor_.sizes[axis],
            "{} has a stride of {}, but the limit is {} bytes in all.", name_, kept[axis], kMaxTensorBytes);
    dense = dense && kept[axis] == usual;
  }
  if (!dense) strides_ = kept;
}

void Tensor::requireNoOverlap() const {
  if (!strides_) return;
  std::vector<std::pair<size_t, size_t>> axes(descriptor_.ndim);
  for (size_t axis = 0; axis < descriptor_.ndim; ++axis) axes[axis] = {(*strides_)[axis], descriptor_.sizes[axis]};
  std::ranges::sort(axes);
  size_t extent = 1;
  for (const auto& [stride, size] : axes) {
    require(size == 1 || stride >= extent, "{} has the shape [{}], so its strides [{}] make elements overlap.", name_,
            fmt::join(std::span(descriptor_.sizes, descriptor_.ndim), ", "),
            fmt::join(std::span(*strides_).first(descriptor_.ndim), ", "));
    extent += (size - 1) * stride;
  }
}

size_t Tensor::bytes() const {
  const std::span sizes(descriptor_.sizes, descriptor_.ndim);
  if (std::ranges::find(sizes, 0) != sizes.end()) return 0;
  size_t total = elementBytes();
  for (const size_t size : sizes) {
    require(size <= kMaxTensorBytes / total, "{} has the shape [{}], but the limit is {} bytes.", name_,
            fmt::join(sizes, ", "), kMaxTensorBytes);
    total *= size;
  }
  if (!strides_) return total;
  size_t last = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * (*strides_)[axis];
  return (last + 1) * elementBytes();
}

void Tensor::requireRows(size_t rows, const char* source) const {
  require(this->rows() == rows, "{} has {} rows, but {} is {}. Pass {} rows.", name_, this->rows(), source, rows, rows);
}

void Tensor::requireAtLeastRows(size_t rows, const char* source) const {
  require(this->rows() >= rows, "{} has {} rows, but {} is {}. Pass at least {} rows.", name_, this->rows(), source,
          rows, rows);
}

void Tensor::requireEntries(size_t entries) const {
  require(rows() >= entries, "{} has {} entries, but it needs {}.", name_, rows(), entries);
}

void Tensor::requireColumns(size_t columns, const char* source) const {
  require(this->columns() == columns, "{} has {} columns, but {} is {}. Pass {} columns.", name_, this->columns(),
          source, columns, columns);
}

void Tensor::requireShape(std::initializer_list<size_t> shape) const {
  const std::span sizes(descriptor_.sizes, descriptor_.ndim);
  require(std::ranges::equal(sizes, shape), "{} has the shape [{}], but it must be [{}].", name_,
          fmt::join(sizes, ", "), fmt::join(shape, ", "));
}

uint32_t Tensor::rowBytes(uint32_t limit, uint32_t unit) const {
  require(columns() <= limit / elementBytes(), "{} has rows of {} elements of {} bytes, but max_token_bytes is {}.",
          name_, columns(), elementBytes(), limit);
  const auto size = static_cast<uint32_t>(columns() * elementBytes());
  require(size != 0 && size % unit == 0, "{} has rows of {} bytes, but they must be a positive multiple of {}.", name_,
          size, unit);
  return size;
}

char* Tensor::windowData(const AddressSpace& space) const {
  void* base = nullptr;
  const ncclResult_t found = nccl().ncclWinGetUserPtr(space.comm, descriptor_.win_hdl, &base);
  require(found == ncclSuccess && base != nullptr, "{}.win_hdl is not a window of the group's communicator.", name_);
  require(descriptor_.win_offset <= kMaxTensorBytes, "{}.win_offset is {}, but the limit is {}.", name_,
          descriptor_.win_offset, kMaxTensorBytes);
  return static_cast<char*>(base) + descriptor_.win_offset;
}

bool Tensor::liesInWindow(const AddressSpace& space) const {
  if (!isWindow()) return false;
  const char* start = windowData(space);
  if (descriptor_.data != nullptr && descriptor_.data != start) return false;
  requireInsideWindow(space);
  return true;
}

void Tensor::requireInsideWindow(const AddressSpace& space) const {
  void* last = nullptr;
  require(bytes() == 0 || nccl().ncclGetLsaDevicePointer(descriptor_.win_hdl, descriptor_.win_offset + bytes() - 1,
                                                         space.place, &last) == ncclSuccess,
          "{} takes {} bytes at offset {}, which is beyond its window.", name_, bytes(), descriptor_.win_offset);
}

ncclWindow_t Tensor::window(const AddressSpace& space) const {
  windowData(space);
  return descriptor_.win_hdl;
}

char* Tensor::data(const AddressSpace& space, size_t alignment) const {
  const size_t size = bytes();
  if (size == 0) return nullptr;
  char* address = static_cast<char*>(descriptor_.data);
  if (address == nullptr) {
    require(isWindow(), "{} has neither data nor a window, but it is not empty.", name_);
    address = windowData(space);
    requireInsideWindow(space);
  }
  alignment = std::max(alignment, elementBytes());
  require(reinterpret_cast<uintptr_t>(address) % alignment == 0, "{} is at {}, but it must be aligned to {} bytes.",
          name_, fmt::ptr(address), alignment);
  const Device& device = space.device;
  require(space.capturing || (device.reaches(address) && device.reaches(address + size - 1)),
          "{} takes {} bytes at {}, which is not memory that the GPU can reach.", name_, size, fmt::ptr(address));
  return address;
}

Strided Tensor::strided(const AddressSpace& space, uint32_t rowBytes, size_t alignment) const {
  constexpr uint32_t kEndless = 31;
  const size_t element = elementBytes();
  const auto paddedBytes = static_cast<uint32_t>(columns() * element);
  Strided rows{data(space, alignment), paddedBytes, 0, 0, {}, kEndless, rowBytes, paddedBytes - rowBytes, kVectorBytes};
  if (strides_) {
    const unsigned last = descriptor_.ndim - 1;
    rows.rowStride = (*strides_)[last - 1] * element;
    if (last == 2) {
      rows.blockGap = (*strides_)[0] * element - descriptor_.sizes[1] * rows.rowStride;
      rows.byBlockRows = Divisor::of(static_cast<uint32_t>(descriptor_.sizes[1]));
    }
    if ((*strides_)[last] != 1) {
      rows.pieceStride = (*strides_)[last] * element;
      rows.pieceBits = std::countr_zero(element);
      rows.fitWordsTo(element);
    }
    rows.fitWordsTo(sizeof(uint32_t));
  }
  rows.fitWordsTo(reinterpret_cast<uintptr_t>(rows.data) | rows.rowStride | rows.blockGap | rowBytes);
  return rows;
}

Tensor summableTokens(const char* name, const ncclEpTensor_t* given, unsigned rank) {
  return {name, given, rank, {ncclBfloat16, ncclFloat16, ncclFloat32}};
}

Dtype summedDtype(const Tensor& tokens) {
  if (tokens.dtype() == ncclBfloat16) return Dtype::kBf16;
  return tokens.dtype() == ncclFloat16 ? Dtype::kFp16 : Dtype::kFp32;
}

void requireAbsent(const void* given, const char* name, const char* when) {
  require(given == nullptr, "{} must be NULL {}.", name, when);
}

bool hasCounters(const ncclEpLayoutInfo_t& info) {
  return info.expert_counters != nullptr || info.src_rank_counters != nullptr || info.expert_offsets != nullptr ||
         info.recv_total_counter != nullptr;
}

ncclEpTensor_t* allocateDescriptor(ncclDataType_t dtype, std::span<const size_t> sizes) {
  auto made = std::make_unique<AllocatedDescriptor>();
  made->ownSizes.assign(sizes.begin(), sizes.end());
  made->size = NCCL_EP_TENSOR_SIZE;
  made->magic = kAllocatedMagic;
  made->ndim = static_cast<unsigned>(sizes.size());
  made->datatype = dtype;
  made->sizes = made->ownSizes.data();
  return made.release();
}

void destroyDescriptor(ncclEpTensor_t* tensor) {
  require(tensor->magic == kAllocatedMagic, "the tensor is not from ncclEpTensorAlloc.");
  auto* made = static_cast<AllocatedDescriptor*>(tensor);
  require(made->sizes == made->ownSizes.data(), "the tensor's sizes pointer was replaced. Put it back first.");
  delete made;
}

}  // namespace laneway
