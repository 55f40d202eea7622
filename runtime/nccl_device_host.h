// The host's side of NCCL's device API. Older releases have no header for it alone.
#pragma once

#include <nccl.h>
#if __has_include(<nccl_device/host.h>)
#include <nccl_device/host.h>
#else
#include <nccl_device/impl/comm__types.h>
#endif
