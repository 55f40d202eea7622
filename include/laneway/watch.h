/* What the host hands to a kernel that waits for a dispatch. It includes nothing, so that NVRTC can read it too. */
#ifndef LANEWAY_WATCH_H_
#define LANEWAY_WATCH_H_

/* From lanewayGetWatch. Pass it to the kernel by value. */
typedef struct {
  unsigned int* failed;           /* on the device, and 0 while the group is healthy */
  unsigned long long deadline_ns; /* twice the group's timeout, so that the dispatch names a late peer first */
} lanewayWatch_t;

#endif
