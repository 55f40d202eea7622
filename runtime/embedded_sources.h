// The kernel templates and their headers, as the build embedded them.
#pragma once

#include <span>
#include <string_view>

namespace laneway {

struct SourceFile {
  const char* name;
  const char* text;
};

// The device headers of one NCCL release, and what differs between releases in the structs that the host uses. NCCL
// serves callers with its own headers or older ones.
struct NcclHeaders {
  int version;
  size_t propertiesBytes;     // of ncclCommProperties_t
  size_t requirementsBytes;   // of ncclDevCommRequirements_t
  size_t contextCountOffset;  // of ncclDevComm's ginContextCount
  std::span<const SourceFile> files;
};

struct EmbeddedSources {
  std::span<const SourceFile> files;
  std::span<const NcclHeaders> nccls;  // the newest first
  std::string_view digest;             // of all names and texts
};

EmbeddedSources embeddedSources();

// Of the host's sources, which lay out the windows that the kernels use.
std::string_view hostDigest();

}  // namespace laneway
