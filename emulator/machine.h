// What a kernel that was compiled for the CPU asks of the emulator. Only its stand-in headers call these.
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
namespace laneway::emulator {

struct ThreadPlace {
  int block;
  int warp;
  int thread;
  int warps;
  char* sharedMemory;
};
const ThreadPlace& place();
uint32_t launch();

void syncBlock();
// Waits for the warp, and returns each thread's value. They are valid until the thread's next collective.
const uint64_t* exchangeInWarp(uint64_t value);

// Lets other threads run after a poll that failed.
void pause();
// Says that something has changed which another thread may be waiting for. It may also delay this thread.
void progress();
uint64_t nanoseconds();

// Ends the kernel and fails its context, as a fault does on a GPU.
[[noreturn]] void refuse(const char* reason);

enum class Access : uint8_t { kLoad, kStore, kFlag, kPoll };

// Refuses an access that is misaligned, or outside the windows and this process's device memory. Counts one that
// crosses a link.
void checkAccess(const void* at, size_t bytes, size_t alignment, Access access);
// The same for an entry of the row map, which is counted as the rank's own work.
void countEntry(const void* at, size_t bytes);
// Checks a store, and returns true if it crosses a link and has been held back. It then lands at the block's next
// `release`, or at the end of the kernel. So a credit that stands where a flag is needed gives wrong rows.
bool holdsStore(void* at, const void* value, size_t bytes);
void release();
// Checks a store that its reader polls. It lands by itself, late and in any order, and at the latest with a `release`.
void postWhole(void* at, const void* value, size_t bytes);
// Refuses a flag that is shared with a kernel of the caller's from outside the default memory synchronization domain.
void checkSignal(const int32_t* flag);
// Lets the kernel access a window, and returns a teammate's part.
char* useWindow(const void* window, int place);
// Which of its communicator's windows this is.
uint64_t windowNumber(const void* window);

// A copy takes effect at any moment from its issue to the wait that covers it.
void bulkLoad(char* tray, const char* from, uint32_t bytes);
void finishLoads();
void bulkStore(char* to, const char* tray, uint32_t bytes);
void finishStoreReads();
void finishStores();

// Counts wrap at 32 bits, as NCCL's do.
struct Session {
  int rank;
  int ranks;
  uint32_t* epoch;
};
// Refuses a session that the DevComm lacks, or that another block or operation uses.
Session openSession(const void* devComm, int session);
uint32_t* sessionInbox(const void* devComm, int session, int owner, int sender);

// Messages land late and in any order. These refuse a peer, context, signal or byte that the DevComm or window lacks,
// and a message for a full queue.
struct Link {
  const void* devComm;
  int context;
  int peer;
};
void put(Link link, const void* window, uint64_t to, uint64_t from, uint32_t bytes, int signal);
void queuePut(Link link, const void* window, uint64_t to, uint64_t from, uint32_t bytes);
void signalAfterPuts(Link link, int signal);
void putWord(Link link, const void* window, uint64_t to, uint64_t value);
const uint32_t* ownSignal(const void* devComm, int context, int signal);
int queueDepth(Link link);
uint64_t markQueue(Link link);
bool hasPassed(Link link, uint64_t mark);
bool flush(const void* devComm, int context);

}  // namespace laneway::emulator
#pragma GCC visibility pop
