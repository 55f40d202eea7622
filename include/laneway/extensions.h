/*
 * Work that frameworks do in passes of their own, done inside dispatch and combine, and statistics. NVIDIA's library
 * has none of these calls. They take the structs of nccl_ep.h, follow its rules, and may be captured in graphs.
 */
#ifndef LANEWAY_EXTENSIONS_H_
#define LANEWAY_EXTENSIONS_H_

#include <laneway/placement.h>
#include <laneway/watch.h>
#include <nccl_ep.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What BF16 rows are quantized to. A value is its code times its block's scale. H is a multiple of 8, and the last
 * block may be short. The BF16 row must fit `max_token_bytes`. */
typedef enum {
  LANEWAY_QUANT_NONE = 0,
  /* E4M3 [H], and an FP32 scale for each 128. `round_scales` makes it a power of two. */
  LANEWAY_QUANT_FP8_BLOCK128 = 1,
  /* E4M3 [H], and for each 32 a uint8 scale e, which means 2^(e - 127) */
  LANEWAY_QUANT_MXFP8 = 2,
  /* ncclFloat4x2 [H / 2], the first of a pair in the low bits, and for each 16 an E4M3 scale over a global one */
  LANEWAY_QUANT_NVFP4 = 3,
  /* E4M3 [H], and for each 128 a uint8 scale as in MXFP8 */
  LANEWAY_QUANT_FP8_BLOCK128_UE8M0 = 4
} lanewayQuantization_t;

/* HT: what a dispatch writes to the rows that hold no token, with their scales, weights and ids. */
typedef enum {
  LANEWAY_UNUSED_ROWS_PADDING = 0, /* zeros where they pad an expert's zone */
  LANEWAY_UNUSED_ROWS_UNTOUCHED = 1,
  LANEWAY_UNUSED_ROWS_ALL = 2 /* zeros in all of them up to the capacity, and -1 as their ids */
} lanewayUnusedRows_t;

/* Fields that are 0 or NULL change nothing. */
typedef struct {
  unsigned int size; /* its sizeof */
  /* Quantizes each BF16 token once, before it crosses a link. `inputs->scales` is then NULL. */
  lanewayQuantization_t quantization;
  /* NVFP4 needs it: [1] FP32, usually 2688 over the largest size that is expected. A value is its code times its
   * block's scale, divided by this. */
  const ncclEpTensor_t* global_scale;
  /* A stride in elements for each dimension of `inputs->scales` and `outputs->scales`, on the host. Column-major [N, S]
   * has {1, N}, or a larger second number. */
  const size_t* input_scale_strides;
  const size_t* output_scale_strides;
  /* HT, expert-major, forward: [L] in the other counters' dtype, for each expert's rows without their padding */
  const ncclEpTensor_t* unpadded_counters;
  lanewayUnusedRows_t unused_rows;
  /* LL, packed: [L] int32, for the row after each expert's last */
  const ncclEpTensor_t* expert_ends;
} lanewayDispatchOptions_t;

/* ncclEpDispatch with more forms of rows, in both algorithms, every layout and both passes. `quant_recipe` is 0.
 *
 * Without a quantization, `inputs->scales` may hold the caller's own scales, of any dtype and row size. They and the
 * tokens are then copied unread.
 *
 * `outputs->scales` has the rows of `outputs->tokens`, and a column for each scale. Where a scale is one byte, it may
 * instead be int32 with four scales in each column, the first in the low byte, and zeros after the last.
 *
 * The granularity of a signal need not divide the alignment. */
ncclResult_t lanewayDispatch(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                             const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layout_info,
                             const ncclEpDispatchConfig_t* config, const lanewayDispatchOptions_t* options,
                             cudaStream_t stream);

/* lanewayDispatch with a quantization as its only option. */
ncclResult_t lanewayDispatchQuantized(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                                      const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layout_info,
                                      const ncclEpDispatchConfig_t* config, lanewayQuantization_t quantization,
                                      cudaStream_t stream);

/* ncclEpCombine whose signal may have any multiple of 512 bytes as its granularity, such as 256 BF16 columns.
 * `quant_recipe` is 0. With `inputs->topk_weights`, a forward HT call weighs as lanewayCombineWeighted does. */
ncclResult_t lanewayCombine(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                            const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                            cudaStream_t stream);

/* ncclEpCombine of BF16 rows that cross the links as MXFP8 or NVFP4, in both algorithms and every layout.
 * `quant_recipe` is 0. With `inputs->topk_weights`, a forward HT call weighs as lanewayCombineWeighted does. */
ncclResult_t lanewayCombineQuantized(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                                     const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                                     lanewayQuantization_t quantization, cudaStream_t stream);

/* HT: a forward ncclEpCombine that multiplies each row by its weight, in FP32. `inputs->topk_weights` is [N] FP32, a
 * weight for each row in either layout; an expert-major dispatch gives exactly that tensor. */
ncclResult_t lanewayCombineWeighted(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                                    const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                                    cudaStream_t stream);

/* HT: the backward pass of lanewayCombineWeighted. `forward_inputs` are the rows and weights that it got, and
 * `output_gradient` is [B, H]. `gradients->tokens` [N, H] gets each row's weight times its token's gradient, and may be
 * the forward rows themselves. `gradients->topk_weights` [N] gets the dot product of each row with its token's
 * gradient, which an expert-major backward ncclEpCombine takes to the router. Padding gets zeros in both. Collective.
 */
ncclResult_t lanewayCombineWeightedBackward(ncclEpHandle_t handle, const ncclEpCombineInputs_t* forward_inputs,
                                            const ncclEpTensor_t* output_gradient,
                                            const ncclEpDispatchOutputs_t* gradients, cudaStream_t stream);

/* Options of a handle. Fields that are 0 change nothing. */
typedef struct {
  unsigned int size; /* its sizeof */
  /* HT: the longest batch of any rank that the handle can route, at most M. Its memory follows this number in place of
   * M.
   */
  unsigned int max_tokens;
  /* Flat: a received row has each id and weight in the source's column, and -1 and 0 in the other columns. A backward
   * combine takes the weights' gradients there too. */
  unsigned int source_columns;
  /* LL, expert-major: the experts' rows follow each other as in HT, each zone starting at a multiple of the config's
   * alignment A, and a token has one row for each expert. All ranks must agree on it.
   *
   * Rows and scales are [N, H]. N = R M min(K, L) + L (A - 1) holds any routing, and a dispatch that brings more than N
   * rows fails the group. Padding is untouched. A dispatch may take [B, K] weights and give [N] FP32. Its `layout_info`
   * may have, all as int32, `expert_counters` (without padding), `expert_offsets`, `recv_total_counter` (with padding)
   * and `src_rank_counters` (tokens). A combine weighs only if it has `outputs->topk_weights`. With NCCL_EP_BWD_PASS it
   * instead gives each column there the FP32 number of its row in `inputs->topk_weights`, as HT does. */
  unsigned int packed;
} lanewayHandleOptions_t;

/* ncclEpHandleMemSize and ncclEpInitHandle with `options`, which may be NULL. An HT handle with the same options on the
 * same `handle_mem` takes over its routing, in any group of the same ranks and experts. */
ncclResult_t lanewayHandleMemSize(ncclEpGroup_t ep_group, ncclEpLayout_t layout, const ncclEpHandleConfig_t* config,
                                  const lanewayHandleOptions_t* options, size_t* size_out, int num_topk);
ncclResult_t lanewayInitHandle(ncclEpHandle_t* handle, ncclEpGroup_t ep_group, ncclEpLayout_t layout,
                               const ncclEpHandleConfig_t* config, const lanewayHandleOptions_t* options, int num_topk,
                               const ncclEpTensor_t* handle_mem);

/* More counters of an HT Update. Each is a 1D int32 tensor, or NULL to leave it out. They include dropped rows. */
typedef struct {
  unsigned int size; /* its sizeof */
  /* [1]: the longest batch of any rank, which may then be beyond M too. If it is beyond the handle's `max_tokens`, the
   * Update makes no routing and leaves zeros in the other counters, so that the ranks can repeat it with larger handles
   * or in a larger group. Without this counter, a peer's batch beyond `max_tokens` fails the group. */
  const ncclEpTensor_t* longest_batch;
  /* [L]. Expert-major: the row after each expert's last, without its padding. Flat: the running sum of the counts. */
  const ncclEpTensor_t* expert_ends;
  /* [R]: the running sum of the tokens that come from each rank */
  const ncclEpTensor_t* rank_ends;
} lanewayUpdateCounters_t;

/* HT: ncclEpUpdateHandle with `counters`. */
ncclResult_t lanewayUpdateHandle(ncclEpHandle_t handle, const ncclEpTensor_t* topk_idx,
                                 const ncclEpLayoutInfo_t* layout_info, const lanewayUpdateCounters_t* counters,
                                 cudaStream_t stream);

/* HT: gives the handle's next routings a capacity of their own, in place of the group's `max_recv_tokens_per_rank`, or
 * with 0 the group's again. Outputs then need only that many rows, and the group's overflow policy applies to it. Its
 * calls never wait for the count and may be captured, also in an eager group. A change ends the handle's routing,
 * unless that is in `handle_mem` and was made with this capacity. Local: ranks may differ. */
ncclResult_t lanewaySetCapacity(ncclEpHandle_t handle, size_t rows);

/* HT in eager mode: says that the handle's routing brings at most `rows` rows, padding included. Until its next Update,
 * its dispatches take outputs of that many rows, never wait for the count, and may be captured. If more rows come than
 * an output has, the group fails. Local. */
ncclResult_t lanewayExpectRows(ncclEpHandle_t handle, size_t rows);

/* Gives what a kernel needs to wait for a dispatch's signal; see laneway/device.cuh. It lasts as long as the group. */
ncclResult_t lanewayGetWatch(ncclEpGroup_t ep_group, lanewayWatch_t* watch);

/* One rank's totals since its group was made. They are always kept and only grow, so subtract two readings for a span.
 * Each is a 1D int64 tensor in device or pinned host memory, or NULL to leave it out. */
typedef struct {
  unsigned int size; /* its sizeof */
  /* [L]: tokens that named each local expert, dropped ones too. HT counts them in each Update, LL in each dispatch. */
  ncclEpTensor_t* expert_tokens;
  /* [1]: rows that NCCL_EP_OVERFLOW_DROP left out, without padding */
  ncclEpTensor_t* dropped_rows;
  /* [R]: nanoseconds that this rank's kernels waited for each peer to join a call (LL: for its rows) */
  ncclEpTensor_t* wait_ns;
} lanewayStatistics_t;

/* Copies the totals in stream order. It is local, and works on a failed group too. */
ncclResult_t lanewayGetStatistics(ncclEpGroup_t ep_group, const lanewayStatistics_t* statistics, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
