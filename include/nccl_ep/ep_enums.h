/* The enums that configure expert-parallel groups and calls. Each is 4 bytes wide. */
#ifndef NCCL_EP_ENUMS_H_
#define NCCL_EP_ENUMS_H_

/* In any numeric config field: let the library choose. */
#define NCCL_EP_AUTO 0

/* How a group moves tokens. */
typedef enum {
  NCCL_EP_ALGO_LOW_LATENCY = 0,    /* LL: small batches, as in decoding */
  NCCL_EP_ALGO_HIGH_THROUGHPUT = 1 /* HT: large batches, as in training and prefill */
} ncclEpAlgorithm_t;

/* What HT does when a rank receives more rows than max_recv_tokens_per_rank. Nothing is written out of bounds. */
typedef enum {
  NCCL_EP_OVERFLOW_AUTO = 0, /* acts as TRAP */
  NCCL_EP_OVERFLOW_TRAP = 1, /* log the count and trap; the next CUDA synchronization fails */
  NCCL_EP_OVERFLOW_DROP = 2  /* leave out the rows beyond the capacity */
} ncclEpOverflowPolicy_t;

/* How received rows are arranged. */
typedef enum {
  NCCL_EP_LAYOUT_UNSET = 0,
  NCCL_EP_LAYOUT_EXPERT_MAJOR = 1, /* a row for each (token, local expert), grouped by expert */
  NCCL_EP_LAYOUT_RANK_MAJOR = 2,   /* LL: a row for each token, in a block for each source rank */
  NCCL_EP_LAYOUT_FLAT = 3          /* HT: a row for each token, packed from row 0 */
} ncclEpLayout_t;

/* The pass that a dispatch or combine belongs to. */
typedef enum { NCCL_EP_FWD_PASS = 0, NCCL_EP_BWD_PASS = 1 } ncclEpPassDir_t;

/* ON requires the dispatch output and the combine input to be NCCL windows. AUTO and OFF take any tensor. */
typedef enum { NCCL_EP_ZERO_COPY_AUTO = 0, NCCL_EP_ZERO_COPY_OFF = 1, NCCL_EP_ZERO_COPY_ON = 2 } ncclEpZeroCopyMode_t;

/* Every value gives the same results. PULL_PUSH makes room to stage a whole batch, for a dispatch with a signal. */
typedef enum { NCCL_EP_HT_FLOW_AUTO = 0, NCCL_EP_HT_FLOW_PUSH_PULL = 1, NCCL_EP_HT_FLOW_PULL_PUSH = 2 } ncclEpHtFlow_t;

/* Which HT calls take counters. Laneway always fixes the rows in ncclEpUpdateHandle. */
typedef enum {
  NCCL_EP_META_EXCHANGE_AUTO = 0,          /* an update and a forward dispatch both write them */
  NCCL_EP_META_EXCHANGE_REQUIRE_FUSED = 1, /* an update refuses them */
  NCCL_EP_META_EXCHANGE_FORCE_SCAN = 2     /* a dispatch leaves them untouched */
} ncclEpMetaExchangePolicy_t;

/* How a dispatch numbers the experts in its output ids. */
typedef enum {
  NCCL_EP_EXPERT_ID_AUTO = 0,  /* acts as LOCAL */
  NCCL_EP_EXPERT_ID_LOCAL = 1, /* from 0 on each rank */
  NCCL_EP_EXPERT_ID_GLOBAL = 2 /* as in the routing */
} ncclEpExpertIdKind_t;

#endif
