/*
 * Expert parallelism: dispatch tokens to the ranks that hold their experts, and combine the results back.
 * This is Laneway's declaration of the interface of NVIDIA's libnccl_ep.so 0.3.1, with which it is binary-compatible.
 *
 *   R  ranks                          E  experts; L = E / R on each rank; expert e lives on rank e / L
 *   B  this rank's tokens, 0 to M     M  max_dispatch_tokens_per_rank
 *   K  top-k                          C  max_recv_tokens_per_rank
 *   H  elements in a token's row      N  rows of an HT receive tensor
 *   HT the high-throughput algorithm  LL the low-latency one
 *
 * Start every struct from its _INIT macro. Older and newer sizes of a struct are accepted; missing fields count as
 * zero, and so do all fields of a NULL config. Structs and descriptors are read during the call only.
 *
 * A call that fails returns ncclInvalidArgument or ncclInvalidUsage before it communicates, logs the cause, and leaves
 * the group usable. What only a kernel can find fails the group on all ranks: the call leaves zeros in its counters and
 * NaN in its sums, and later calls return an error. laneway/inspect.h lists the causes.
 *
 * All ranks issue a group's collective calls in one order. Two that overlap on the device fail the group. The caller
 * keeps host threads from using one group at once.
 *
 * A call's tensors must live, and its inputs stay unchanged, until its work on the stream has ended. With `send_only`:
 *
 *             until the call's own work has ended         until that of its ncclEpComplete has
 *   dispatch  the inputs, and the handle's `topk_idx`     the outputs, the counters and `handle_mem`
 *   combine   the inputs                                  the outputs, of which `topk_weights` is read only then, and
 *                                                         `handle_mem`
 */
#ifndef NCCL_EP_H_
#define NCCL_EP_H_

#include <cuda.h>
#include <nccl.h>
#include <stddef.h>
#include <stdint.h>

#include "nccl_ep/ep_abi.h"
#include "nccl_ep/ep_enums.h"

/* The release of the interface. Clients choose features by it. */
#define NCCL_EP_MAJOR 0
#define NCCL_EP_MINOR 3
#define NCCL_EP_PATCH 1
#define NCCL_EP_VERSION_CODE (NCCL_EP_MAJOR * 10000 + NCCL_EP_MINOR * 100 + NCCL_EP_PATCH)
/* The generation of the structs below. */
#define NCCL_EP_API_VERSION 5

/* One byte that holds two FP4 values. */
#ifndef ncclFloat4x2
#define ncclFloat4x2 ((ncclDataType_t)12)
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* How a dispatch treats its payload. */
typedef enum {
  NCCL_EP_DISP_QUANT_NONE = 0,      /* copy the rows; there are no scales */
  NCCL_EP_DISP_QUANT_FWD = 1,       /* copy rows and scales that the caller has quantized */
  NCCL_EP_DISP_QUANT_DS_FP8E3M4 = 2 /* LL: quantize BF16 to E4M3 in blocks of 128 */
} ncclEpDispQuant_t;

/* How a combine encodes rows on their way home. */
typedef enum {
  NCCL_EP_COMB_QUANT_NONE = 0,
  NCCL_EP_COMB_QUANT_NVFP4 = 1, /* LL */
  NCCL_EP_COMB_QUANT_MXFP8 = 2  /* HT */
} ncclEpCombQuant_t;

/* What one flag of a signal covers. The last two names are older spellings. */
typedef enum {
  NCCL_EP_SIGNAL_UNIT_AUTO = 0,
  NCCL_EP_SIGNAL_UNIT_ROWS = 1,
  NCCL_EP_SIGNAL_UNIT_COLUMNS = 2,
  NCCL_EP_SIGNAL_UNIT_TILE_ROWS = 1,
  NCCL_EP_SIGNAL_UNIT_CHUNK_ELEMS = 2
} ncclEpSignalUnit_t;

/* The ranks of a communicator, with their kernels and buffers. */
typedef struct ncclEpGroup* ncclEpGroup_t;
/* One routing of one batch: where each token goes, and where each received row lies. */
typedef struct ncclEpHandle* ncclEpHandle_t;

/* A dense, row-major tensor in device memory. One with a zero extent needs no storage. */
typedef struct ncclEpTensor {
  unsigned int size;
  unsigned int magic;
  unsigned int ndim;
  ncclDataType_t datatype;
  void* data;           /* the first element, or NULL if only the window is given */
  ncclWindow_t win_hdl; /* a window of the group's communicator, or NULL */
  uint64_t win_offset;  /* of the first element in the window, in bytes */
  size_t* sizes;        /* `ndim` extents, on the host */
} ncclEpTensor_t;

/* Options of ncclEpTensorAlloc. There are none yet. */
typedef struct {
  unsigned int size;
  unsigned int magic;
} ncclEpTensorAllocConfig_t;

/* Allocate and free device memory, as cudaMalloc and cudaFree do. */
typedef cudaError_t (*ncclEpAllocFn_t)(void** ptr, size_t size, void* context);
typedef cudaError_t (*ncclEpFreeFn_t)(void* ptr, void* context);

/* An allocator for handle memory: both callbacks or neither. Update, dispatch and combine never call it. */
typedef struct {
  ncclEpAllocFn_t alloc_fn;
  ncclEpFreeFn_t free_fn;
  void* context; /* passed to both */
} ncclEpAllocConfig_t;

/* The shape and resources of a group. The ranks' resolved values must be equal. */
typedef struct {
  unsigned int size;
  unsigned int magic;
  unsigned int version; /* NCCL_EP_API_VERSION; only `size` decides which fields are read */
  ncclEpAlgorithm_t algorithm;
  unsigned int num_experts;                  /* E, a multiple of R */
  unsigned int max_dispatch_tokens_per_rank; /* M */
  unsigned int max_recv_tokens_per_rank;     /* HT: C, at least M, counting padding; 0 is eager mode: no limit */
  unsigned int max_token_bytes;              /* the longest row with its scales; HT: a multiple of 16 */
  unsigned long rdma_buffer_size;            /* LL: the most bytes for buffers; 0 lets handles grow them */
  unsigned int num_qp_per_rank;              /* across LSA teams: the most GIN contexts; 0 chooses */
  unsigned int num_channels;                 /* no effect */
  unsigned int max_num_sms;                  /* SMs of each operation; the default is 16 in HT and all in LL */
  ncclEpAllocConfig_t alloc;
  unsigned int enable_mask; /* LL: mask a late rank and go on */
  uint64_t timeout_ns;      /* bound on each wait for a peer; the default is 30 minutes, or 100 s with masks */
  ncclEpZeroCopyMode_t zero_copy;
  ncclEpOverflowPolicy_t overflow_policy;
  unsigned int num_topk; /* the largest K of any handle; 0 allows 64 */
  unsigned char padding_v2[4];
  unsigned int dispatch_num_sms; /* beats max_num_sms */
  unsigned int combine_num_sms;  /* beats max_num_sms */
  ncclEpHtFlow_t ht_flow;
  ncclEpMetaExchangePolicy_t meta_exchange_policy;
  unsigned int num_attn_ranks; /* LL: the first ranks hold tokens and no experts */
  unsigned char padding_v4[4];
  unsigned int dispatch_bwd_num_sms; /* 0 takes the forward budget */
  unsigned int combine_bwd_num_sms;  /* 0 takes the forward budget */
} ncclEpGroupConfig_t;

/* Optional 1D outputs that describe the received rows. The call that gets them writes them in stream order. */
typedef struct {
  unsigned int size;
  unsigned int magic;
  ncclEpTensor_t* expert_counters;    /* [L]. Flat: rows that name the expert, int32. Expert-major: its zone's size. */
  ncclEpTensor_t* src_rank_counters;  /* [R], LL rank-major: rows from each rank */
  ncclEpTensor_t* expert_offsets;     /* [L], HT expert-major: the first row of each zone */
  ncclEpTensor_t* recv_total_counter; /* [1], HT: all rows, with padding, before any are dropped */
  ncclEpExpertIdKind_t recv_topk_idx_kind; /* read by dispatch */
  unsigned char padding_v2[4];
} ncclEpLayoutInfo_t;

/* HT expert-major: flags through which another kernel follows a dispatch or feeds a combine. */
typedef struct {
  unsigned int size;
  unsigned int magic;
  int granularity; /* rows or columns for each flag */
  ncclEpSignalUnit_t unit;
  ncclEpTensor_t* signal; /* 1D int32, preset to -1; flag i becomes i when part i is ready */
} ncclEpSignal_t;

/* What a rank sends. A backward dispatch has no weights and no ids, here or in its outputs. */
typedef struct {
  unsigned int size;
  unsigned int magic;
  ncclEpTensor_t* tokens;       /* [B, H] BF16, FP16, FP32 or uint8. HT: aligned to 16 bytes, rows too. */
  ncclEpTensor_t* topk_weights; /* [B, K] FP32. LL: also BF16, and NULL if expert-major. */
  ncclEpTensor_t* scales;       /* only with NCCL_EP_DISP_QUANT_FWD */
} ncclEpDispatchInputs_t;

/* What a rank receives. In HT, N is at least C, or in eager mode the number of received rows. */
typedef struct {
  unsigned int size;
  unsigned int magic;
  ncclEpTensor_t* tokens;       /* [N, H]. LL: [L, R * M, H] if expert-major, else [R, M, H]. In the input's dtype. */
  ncclEpTensor_t* topk_weights; /* Flat: [N, K]. HT expert-major: [N]. Rank-major: [R, M, K]. LL expert-major: NULL. */
  ncclEpTensor_t* scales;       /* only with a recipe */
  /* Flat: [N, K] int64, the row's local experts ascending, then -1.
   * Rank-major: [R, M, K] int32 in the source's columns, -1 if not local. Expert-major: NULL. */
  ncclEpTensor_t* topk_idx;
  ncclEpSignal_t* dispatch_signal;
} ncclEpDispatchOutputs_t;

/* The experts' results, in the rows that dispatch filled. They are never changed. */
typedef struct {
  unsigned int size;
  unsigned int magic;
  ncclEpTensor_t* tokens;       /* BF16, FP16 or FP32. HT: [N, H], with at least the received rows. LL: as received. */
  ncclEpTensor_t* topk_weights; /* HT backward: gradients of the received weights, in their shape */
  ncclEpTensor_t* scales;       /* only with a recipe */
  ncclEpSignal_t* combine_signal;
} ncclEpCombineInputs_t;

/* The sums for this rank's tokens. */
typedef struct {
  unsigned int size;
  unsigned int magic;
  ncclEpTensor_t* tokens;       /* [B, H], in the dtype of the input */
  ncclEpTensor_t* topk_weights; /* [B, K]. LL expert-major: an input. HT backward: their gradients. Else ignored. */
} ncclEpCombineOutputs_t;

/* Options of a handle. */
typedef struct {
  unsigned int size;
  unsigned int magic;
  /* HT expert-major: each expert's zone is padded with zero rows to a multiple of this power of two. 0 means 1. */
  size_t dispatch_output_per_expert_alignment;
} ncclEpHandleConfig_t;

/* What ncclEpImportHandle must know of the routing in a buffer. */
typedef struct {
  unsigned int size;
  unsigned int magic;
  int num_tokens; /* B */
  int num_topk;   /* K */
  ncclDataType_t topk_idx_datatype;
} ncclEpHandleState_t;

/* Options of one dispatch. */
typedef struct {
  unsigned int size;
  unsigned int magic;
  unsigned int send_only;    /* LL: leave the receiving to ncclEpComplete. HT ignores it. */
  unsigned int round_scales; /* FP8 recipe: make each scale a power of two */
  ncclEpPassDir_t pass_direction;
  ncclEpDispQuant_t quant_recipe;
} ncclEpDispatchConfig_t;

/* Options of one combine. */
typedef struct {
  unsigned int size;
  unsigned int magic;
  unsigned int send_only; /* LL: leave the receiving to ncclEpComplete. HT ignores it. */
  ncclEpPassDir_t pass_direction;
  ncclEpCombQuant_t quant_recipe;
} ncclEpCombineConfig_t;

/* Options of ncclEpComplete. There are none yet. */
typedef struct ncclEpCompleteConfig {
  unsigned int size;
  unsigned int magic;
} ncclEpCompleteConfig_t;

/* Gives NCCL_EP_VERSION_CODE of the loaded library. */
ncclResult_t ncclEpGetVersion(int* version);

/* Makes a descriptor with its own copy of `sizes` and no storage. The caller sets `data` or the window, and may change
 * the values in `sizes` but not the pointer. `config` may be NULL. */
ncclResult_t ncclEpTensorAlloc(ncclEpTensor_t** tensor, unsigned int ndim, ncclDataType_t datatype, const size_t* sizes,
                               const ncclEpTensorAllocConfig_t* config);

/* Frees a descriptor from ncclEpTensorAlloc, never its data. NULL is accepted. */
ncclResult_t ncclEpTensorDestroy(ncclEpTensor_t* tensor);

/* Compiles and loads the kernels, allocates the buffers and makes the communicator's device current. Collective and
 * blocking. If the ranks disagree or one of them fails, every rank gets the error. Not for graph capture. A wait for an
 * absent rank ends with ncclRemoteError after the timeout, but no sooner than 5 s; abort the communicator then. */
ncclResult_t ncclEpCreateGroup(ncclEpGroup_t* ep_group, ncclComm_t comm, const ncclEpGroupConfig_t* config);

/* Waits for the device and frees the group. Destroy its handles before and its communicator after. NULL is accepted.
 * Peers that still need this rank fail, or mask it. Once this has succeeded, no peer writes this rank's memory. If a
 * wait times out it returns an error, and the group's memory is leaked. Either way the group is gone. */
ncclResult_t ncclEpGroupDestroy(ncclEpGroup_t ep_group);

/* Gives the bytes of `handle_mem` for a handle of this layout and K. `config` may be NULL. */
ncclResult_t ncclEpHandleMemSize(ncclEpGroup_t ep_group, ncclEpLayout_t layout, const ncclEpHandleConfig_t* config,
                                 size_t* size_out, int num_topk);

/* Makes a handle without a routing. `handle_mem` is NULL for the library's memory, or a 1D uint8 tensor, 16-byte
 * aligned, that the caller keeps alive and need not clear. `config` may be NULL. Local, with no device work, unless an
 * LL group must grow its buffers for it: then it is collective and blocking, with no call of the group in flight. */
ncclResult_t ncclEpInitHandle(ncclEpHandle_t* handle, ncclEpGroup_t ep_group, ncclEpLayout_t layout,
                              const ncclEpHandleConfig_t* config, int num_topk, const ncclEpTensor_t* handle_mem);

/* HT: makes a ready handle from a copy of `handle_mem` that was taken after an Update. Local, with no device work. The
 * first call that uses the handle checks the copy. */
ncclResult_t ncclEpImportHandle(ncclEpHandle_t* handle, ncclEpGroup_t ep_group, ncclEpLayout_t layout,
                                const ncclEpHandleConfig_t* config, const ncclEpHandleState_t* state,
                                const ncclEpTensor_t* handle_mem);

/* Sets the routing. `topk_idx` is [B, K] int32 or int64, with global expert ids; B may change from call to call.
 * A negative id means no expert. An id of E or more fails the group. An expert that a token names twice gets one row
 * with the sum of the weights in HT. In LL expert-major it gets two, which become one if the batch names it more than M
 * times. `layout_info` may be NULL. Collective in HT; may be captured. LL only keeps the pointer, reads the ids in each
 * dispatch, and takes no counters. */
ncclResult_t ncclEpUpdateHandle(ncclEpHandle_t handle, const ncclEpTensor_t* topk_idx,
                                const ncclEpLayoutInfo_t* layout_info, cudaStream_t stream);

/* ncclEpInitHandle with the library's memory and the K of `topk_idx`, then ncclEpUpdateHandle. */
ncclResult_t ncclEpCreateHandle(ncclEpHandle_t* handle, ncclEpGroup_t ep_group, ncclEpLayout_t layout,
                                const ncclEpTensor_t* topk_idx, const ncclEpLayoutInfo_t* layout_info,
                                const ncclEpHandleConfig_t* config, cudaStream_t stream);

/* Frees a handle without waiting for the device. Graphs that captured it stay valid. NULL is accepted. A handle with a
 * pending `send_only` call is refused. */
ncclResult_t ncclEpHandleDestroy(ncclEpHandle_t handle);

/* Sends each token to the ranks that hold its experts. Rows arrive in the order of (source rank, token), within each
 * zone if expert-major. `layout_info` and `config` may be NULL. Collective; may be captured, but not in eager mode,
 * where it may wait for the stream. */
ncclResult_t ncclEpDispatch(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                            const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layout_info,
                            const ncclEpDispatchConfig_t* config, cudaStream_t stream);

/* Sums each token's rows on its source rank. In HT the sum is unweighted, in FP32 and in ascending rank order, after
 * each rank has summed and rounded its own rows of the token. In LL it is in FP32 and in column order, weighted if
 * expert-major, and uses the rows of the handle's latest dispatch, which must be the same on all ranks. A token without
 * rows gets zeros. `config` may be NULL. Collective; may be captured. */
ncclResult_t ncclEpCombine(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                           const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                           cudaStream_t stream);

/* With num_attn_ranks: an attention rank's side of a dispatch. */
ncclResult_t ncclEpAfDispatch(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                              const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layout_info,
                              const ncclEpDispatchConfig_t* config, cudaStream_t stream);

/* With num_attn_ranks: an expert rank's side of a dispatch. */
ncclResult_t ncclEpAfRecv(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                          const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layout_info,
                          const ncclEpDispatchConfig_t* config, cudaStream_t stream);

/* With num_attn_ranks: an attention rank's side of a combine. */
ncclResult_t ncclEpAfCombine(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                             const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                             cudaStream_t stream);

/* With num_attn_ranks: an expert rank's side of a combine. */
ncclResult_t ncclEpAfReturn(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                            const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                            cudaStream_t stream);

/* Finishes an LL call made with `send_only`. The work is ordered on both `stream` and the stream of that call. A group
 * may have two pending calls, on different handles. With nothing pending on this handle, as always in HT, it succeeds
 * and does nothing. */
ncclResult_t ncclEpComplete(ncclEpHandle_t handle, const ncclEpCompleteConfig_t* config, cudaStream_t stream);

/* With enable_mask: copies the mask to `mask_status`, int[R] on the device. 1 is active and 0 is masked. */
ncclResult_t ncclEpMaskQuery(ncclEpGroup_t ep_group, int* mask_status, cudaStream_t stream);

/* With enable_mask: sets the mask from `mask`, int[R] on the host. */
ncclResult_t ncclEpMaskUpdate(ncclEpGroup_t ep_group, const int* mask, cudaStream_t stream);

/* With enable_mask: meets the active ranks, makes every rank active again and waits for the stream. A masked rank must
 * have finished its queued calls by then. It need not call this unless it has masked others. It drops a pending call,
 * whose ncclEpComplete then returns ncclInvalidUsage. */
ncclResult_t ncclEpMaskClean(ncclEpGroup_t ep_group, cudaStream_t stream);

/* With enable_mask: gives 1 if a rank has been masked by a call, else 0. It does not synchronize. */
ncclResult_t ncclEpGetAsyncError(ncclEpGroup_t ep_group, int* error_out);

/* With enable_mask: resets what ncclEpGetAsyncError gives. */
ncclResult_t ncclEpErrorClear(ncclEpGroup_t ep_group);

#ifdef __cplusplus
}
#endif

#endif
