/*
 * Laneway's own calls for looking into a group. NVIDIA's library does not have them.
 * They are local, never synchronize and may be made during graph capture. Set each struct's `size` to its sizeof.
 */
#ifndef LANEWAY_INSPECT_H_
#define LANEWAY_INSPECT_H_

#include <nccl_ep.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What a group resolved to. */
typedef struct {
  unsigned int size;
  unsigned int dispatch_sms;
  unsigned int combine_sms;
  unsigned int barrier_sessions;  /* 0 in LL */
  unsigned int compiled_programs; /* those that this rank did not find in the kernel cache */
  uint64_t buffer_bytes;          /* device memory that the library holds for the group and its handles */
  unsigned int team_size;         /* the ranks in each LSA team */
  unsigned int reordered;         /* 1 if the library made a communicator of its own to get larger teams */
  unsigned int gin_contexts;      /* 0 in one team */
} lanewayGroupInfo_t;

/* Something that a kernel found, on this rank or on a peer that told it. All but MASKED fail the group. */
typedef enum {
  LANEWAY_INCIDENT_NONE = 0,
  LANEWAY_INCIDENT_OVERFLOW = 1,     /* more rows than the capacity, under the TRAP policy */
  LANEWAY_INCIDENT_UNPREPARED = 2,   /* `handle_mem` held no routing, or that of another shape */
  LANEWAY_INCIDENT_MISMATCH = 3,     /* the ranks made different calls, such as with different K */
  LANEWAY_INCIDENT_NO_SIGNAL = 4,    /* a flag of `combine_signal` did not come */
  LANEWAY_INCIDENT_TIMEOUT = 5,      /* a peer did not come */
  LANEWAY_INCIDENT_BAD_EXPERT = 6,   /* an expert id was E or more */
  LANEWAY_INCIDENT_SHORT_TENSOR = 7, /* a tensor had fewer rows than were received */
  LANEWAY_INCIDENT_REPEATS = 8,      /* never reported: a batch may name an expert any number of times */
  LANEWAY_INCIDENT_MASKED = 9,       /* LL: a peer was masked; ncclEpErrorClear forgets it */
  LANEWAY_INCIDENT_PEER_LEFT = 10,   /* a peer destroyed its group while this rank needed it */
  LANEWAY_INCIDENT_OVERLAP = 11,     /* two calls of the group ran at once on one rank */
  LANEWAY_INCIDENT_LONG_BATCH = 12,  /* a rank had more tokens than a handle's own `max_tokens` */
  LANEWAY_INCIDENT_BAD_TABLE = 13,   /* a placement table lacked an expert, named none, or differed between ranks */
  LANEWAY_INCIDENT_NETWORK = 14      /* a rank's messages to other teams no longer left it */
} lanewayIncident_t;

/* What has failed a group, or else a masking. */
typedef struct {
  unsigned int size;
  lanewayIncident_t incident;
  int failed; /* if 1, kernels leave zeros in counters and NaN in sums, and calls return an error: destroy the group */
  int peer;   /* the rank to blame, or -1 */
  char message[256]; /* as logged; empty without an incident */
} lanewayGroupStatus_t;

/* Loads NCCL, NVRTC and the driver, as the first ncclEpCreateGroup would. If one cannot work, the message has the
 * version that was found and the one that is needed. Not for graph capture. */
ncclResult_t lanewayCheckLibraries(void);

/* Fills `info`. */
ncclResult_t lanewayGetGroupInfo(ncclEpGroup_t ep_group, lanewayGroupInfo_t* info);

/* Fills `status`. It covers the kernels that have run, so wait for the stream first to judge a call. */
ncclResult_t lanewayGetGroupStatus(ncclEpGroup_t ep_group, lanewayGroupStatus_t* status);

/* Gives the LSA team of any rank, from 0. The order of an HT combine's sum depends on the teams. */
ncclResult_t lanewayGetTeam(ncclEpGroup_t ep_group, int rank, int* team);

/* The message of this thread's latest failed call, or "". It is valid until the thread's next failed call. */
const char* lanewayGetLastError(void);

#ifdef __cplusplus
}
#endif

#endif
