// What a program runs on, the GPUs or the emulator, and the calls that it needs beyond those of the library.
#pragma once

#include <filesystem>
#include <string>

#include "emulator/control.h"
#include "runtime/driver_api.h"
#include "runtime/nccl_api.h"

namespace laneway {

// The folder that holds tools/ and tests/, in a build and in a pack.
std::filesystem::path topFolder();

// The shared libraries that were built or installed with this program.
std::filesystem::path libraryFile();
std::filesystem::path emulatorFile();
// The folder that holds deep_ep, if the build has the Python package.
std::filesystem::path pythonSiteFolder();

// Puts this process on the emulator that was built with it. Call it before anything else uses CUDA or NCCL.
void useEmulator();

// Whether the driver of this process is the emulator, by `useEmulator` or by LD_LIBRARY_PATH.
bool onEmulator();

// Whether the machine has a GPU. It leaves the process free to use the emulator instead.
bool hasGpu();

int deviceCount();
// The most ranks on one device when they are dealt over all of them.
int ranksPerDevice(int ranks);
std::string deviceName(int device);
size_t freeDeviceBytes();

// Sets the variables that NCCL needs for ranks that may share a GPU, unless they are set. Call it before any use of
// CUDA. `fewCtas` keeps NCCL's own kernels small.
void prepareRanks(bool oneMachine = true, bool fewCtas = true);

struct ProgramApi {
  const SharedLibrary& library = driver().library;
  LANEWAY_IMPORT(cuDeviceGetCount);
  LANEWAY_IMPORT(cuDeviceGetName);
  LANEWAY_IMPORT(cuMemGetInfo);
  LANEWAY_IMPORT(cuStreamBeginCapture);
  LANEWAY_IMPORT(cuStreamEndCapture);
  LANEWAY_IMPORT(cuGraphInstantiate);
  LANEWAY_IMPORT(cuGraphLaunch);
  LANEWAY_IMPORT(cuGraphDestroy);
  LANEWAY_IMPORT(cuGraphExecDestroy);
};
const ProgramApi& programApi();

struct EmulatorApi {
  const SharedLibrary& library = driver().library;
  LANEWAY_IMPORT(lanewayEmulatorTakeTraffic);
  LANEWAY_IMPORT(lanewayEmulatorSetSeed);
  LANEWAY_IMPORT(lanewayEmulatorLimitAllocations);
};
const EmulatorApi& emulatorApi();

}  // namespace laneway
