// What follows from a GPU's architecture, which is 90 for sm_90.
#pragma once

namespace laneway {

constexpr int kOldestArchitecture = 80;
// The first with bulk copies, early launches and memory synchronization domains.
constexpr int kHopper = 90;

// Those of desktops and PCIe cards, which have smaller SMs and no NVLink.
constexpr bool isDesktop(int architecture) { return architecture == 86 || architecture == 89 || architecture >= 120; }

// The most that one block can have.
constexpr int sharedBytesOf(int architecture) {
  if (isDesktop(architecture)) return 99 << 10;
  return (architecture < kHopper ? 163 : 227) << 10;
}

}  // namespace laneway
