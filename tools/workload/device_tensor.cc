#include "tools/workload/device_tensor.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "tools/workload/elements.h"

namespace laneway {
namespace {

constexpr size_t kGuardBytes = 256;
constexpr size_t kBlockBytes = size_t{16} << 20;

struct Bf16 {
  Bf16() = default;
  explicit Bf16(double value) { ElementType(ncclBfloat16).write(static_cast<float>(value), bytes.data()); }
  explicit operator double() const { return ElementType(ncclBfloat16).read(bytes.data()); }
  std::array<char, 2> bytes;
};

// Calls `use` with a value of the C++ type of the dtype.
template <class Use>
void withNumberType(ncclDataType_t dtype, Use use) {
  if (dtype == ncclFloat32) return use(float{});
  if (dtype == ncclBfloat16) return use(Bf16{});
  return dtype == ncclInt32 ? use(int32_t{}) : use(int64_t{});
}

}  // namespace

DeviceTensor::DeviceTensor(const Stream& stream, ncclDataType_t dtype, std::vector<size_t> sizes, ncclComm_t windowOf,
                           size_t skippedBytes)
    : stream_(stream),
      sizes_(std::move(sizes)),
      elementBytes_(elementBytesOf(dtype)),
      rowBytes_(elementBytes_ * (sizes_.size() == 1 ? 1 : sizes_.back())),
      paddedBytes_((rows() * rowBytes_ + 3) / 4 * 4 + 2 * kGuardBytes),
      skippedBytes_(skippedBytes),
      descriptor_(NCCL_EP_TENSOR_INIT) {
  descriptor_.ndim = static_cast<unsigned>(sizes_.size());
  descriptor_.datatype = dtype;
  descriptor_.sizes = sizes_.data();
  if (windowOf == nullptr) {
    memory_ = allocateDevice(skippedBytes + paddedBytes_);
    setRows(sizes_[0]);
  } else {
    window_.emplace(skippedBytes + paddedBytes_).share(Communicator(windowOf));
    descriptor_.win_hdl = window_->handle();
    descriptor_.win_offset = skippedBytes + kGuardBytes;
  }
  poison();
}

char* DeviceTensor::data() const { return start() + kGuardBytes; }

bool DeviceTensor::holdsAny() const { return paddedBytes_ > 2 * kGuardBytes; }

void DeviceTensor::setRows(size_t rows) {
  sizes_[0] = rows;
  descriptor_.data = rows == 0 || descriptor_.win_hdl != nullptr ? nullptr : data();
}

void DeviceTensor::forgetWindow() {
  descriptor_.win_hdl = nullptr;
  setRows(sizes_[0]);
}

void DeviceTensor::poison() const {
  stream_.fill(start(), ~0U, paddedBytes_);
  stream_.synchronize();
}

void DeviceTensor::zero() const {
  writeRows([](size_t /*row*/, std::span<char> bytes) { std::ranges::fill(bytes, 0); });
}

bool DeviceTensor::guardsIntact() const {
  std::array<char, 2 * kGuardBytes> guards{};
  stream_.copy(guards.data(), start(), kGuardBytes);
  stream_.copy(guards.data() + kGuardBytes, data() + rows() * rowBytes_, kGuardBytes);
  stream_.synchronize();
  return isPoison(guards);
}

template <class Transfer>
void DeviceTensor::inBlocks(Transfer transfer) const {
  if (rowBytes_ == 0) return;
  const size_t blockRows = std::min(rows(), kBlockBytes / rowBytes_ + 1);
  std::vector<char> block(blockRows * rowBytes_);
  for (size_t first = 0; first < rows(); first += blockRows) {
    transfer(first, std::span(block).first(std::min(blockRows, rows() - first) * rowBytes_));
  }
}

void DeviceTensor::writeRows(const std::function<void(size_t, std::span<char>)>& fill) const {
  inBlocks([&](size_t first, std::span<char> block) {
    for (size_t at = 0; at < block.size(); at += rowBytes_) fill(first + at / rowBytes_, block.subspan(at, rowBytes_));
    stream_.copy(data() + first * rowBytes_, block.data(), block.size());
    stream_.synchronize();
  });
}

void DeviceTensor::readRows(const std::function<void(size_t, std::span<const char>)>& visit) const {
  inBlocks([&](size_t first, std::span<char> block) {
    stream_.copy(block.data(), data() + first * rowBytes_, block.size());
    stream_.synchronize();
    for (size_t at = 0; at < block.size(); at += rowBytes_) visit(first + at / rowBytes_, block.subspan(at, rowBytes_));
  });
}

void DeviceTensor::writeNumbers(const std::function<double(size_t)>& number) const {
  size_t index = 0;
  withNumberType(descriptor_.datatype, [&]<class Number>(Number) {
    writeRows([&](size_t /*row*/, std::span<char> bytes) {
      for (size_t at = 0; at < bytes.size(); at += sizeof(Number)) {
        const auto value = static_cast<Number>(number(index++));
        std::memcpy(&bytes[at], &value, sizeof(value));
      }
    });
  });
}

std::vector<double> DeviceTensor::readNumbers() const {
  std::vector<double> numbers;
  withNumberType(descriptor_.datatype, [&]<class Number>(Number value) {
    readRows([&](size_t /*row*/, std::span<const char> bytes) {
      for (size_t at = 0; at < bytes.size(); at += sizeof(Number)) {
        std::memcpy(&value, &bytes[at], sizeof(value));
        numbers.push_back(static_cast<double>(value));
      }
    });
  });
  return numbers;
}

bool isPoison(std::span<const char> bytes) {
  return bytes.empty() || (bytes[0] == '\xFF' && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

}  // namespace laneway
