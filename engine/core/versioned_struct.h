// Reading the public structs, which callers may have built with an older or a newer header.
#pragma once

#include <nccl_ep.h>

#include <algorithm>
#include <cstring>

#include "runtime/error.h"

namespace laneway {

// Copies the fields that both sides know and leaves the others zero. `size` stays the caller's.
template <class Struct>
Struct readStruct(const Struct* given, const char* name, unsigned firstVersionSize) {
  require(given != nullptr, "{} is NULL, but it is required.", name);
  // The caller's struct may be shorter than ours, so it is only ever read as bytes.
  unsigned size = 0;
  std::memcpy(&size, static_cast<const void*>(given), sizeof(size));
  require(size >= firstVersionSize, "{}.size is {}, but the struct has at least {} bytes. Start from its _INIT macro.",
          name, size, firstVersionSize);
  Struct known{};
  std::memcpy(&known, static_cast<const void*>(given), std::min<size_t>(size, sizeof(Struct)));
  require(known.magic == NCCL_EP_MAGIC, "{}.magic is {:#x}, not {:#x}. Start from the struct's _INIT macro.", name,
          known.magic, NCCL_EP_MAGIC);
  return known;
}

// NULL counts as all fields zero.
template <class Struct>
Struct readOptionalStruct(const Struct* given, const char* name, unsigned firstVersionSize) {
  return given == nullptr ? Struct{} : readStruct(given, name, firstVersionSize);
}

// The bits of an enum field. A C caller may have stored any number there, which C++ must not load as the enum.
template <class Enum>
unsigned enumBits(const Enum& field) {
  unsigned bits = 0;
  static_assert(sizeof(field) == sizeof(bits));
  std::memcpy(&bits, &field, sizeof(bits));
  return bits;
}

// An enum field whose enumerators run from 0 to `last`.
template <class Enum>
Enum readEnum(const Enum& field, const char* name, Enum last) {
  const unsigned bits = enumBits(field);
  require(bits <= static_cast<unsigned>(last), "{} is {}, but its values run from 0 to {}.", name,
          static_cast<int>(bits), static_cast<unsigned>(last));
  return static_cast<Enum>(bits);
}

}  // namespace laneway
