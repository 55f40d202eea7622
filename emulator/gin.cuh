// The emulator's stand-in for jit_templates/hw/gin.cuh.
#pragma once

#include "emulator/hardware.cuh"

namespace laneway::hw {

inline emulator::Link linkOf(const Peers& peers, int context, int seat) {
  return {peers.state->devComm.bytes, context, seat};
}

inline void put(const Peers& peers, int context, int seat, void* window, uint64_t to, uint64_t from, uint32_t bytes,
                int signal) {
  emulator::put(linkOf(peers, context, seat), window, to, from, bytes, signal);
}
inline void queuePut(const Peers& peers, int context, int seat, uint64_t to, uint64_t from, uint32_t bytes) {
  emulator::queuePut(linkOf(peers, context, seat), peers.window, to, from, bytes);
}
inline void signalAfterPuts(const Peers& peers, int context, int seat, int signal) {
  emulator::signalAfterPuts(linkOf(peers, context, seat), signal);
}
inline void releaseToNetwork() {}
inline void putWord(const Peers& peers, int context, int seat, uint64_t to, uint64_t value) {
  emulator::putWord(linkOf(peers, context, seat), peers.window, to, value);
}
inline uint32_t readSignal(const Peers& peers, int context, int signal) {
  return observe(emulator::ownSignal(peers.state->devComm.bytes, context, signal)) % (1U << kSignalBits);
}
inline int queueDepth(const Peers& peers, int context, int seat) {
  return emulator::queueDepth(linkOf(peers, context, seat));
}
inline QueueMark markQueue(const Peers& peers, int context, int seat) {
  return {{static_cast<uint64_t>(seat), emulator::markQueue(linkOf(peers, context, seat))}};
}
inline bool hasPassed(const Peers& peers, int context, QueueMark mark) {
  return emulator::hasPassed(linkOf(peers, context, static_cast<int>(mark.words[0])), mark.words[1]);
}
inline bool flush(const Peers& peers, int context) { return emulator::flush(peers.state->devComm.bytes, context); }

}  // namespace laneway::hw
