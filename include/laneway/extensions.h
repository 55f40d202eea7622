/*
 * Work that frameworks do in passes of their own, done inside dispatch and combine, and statistics. NVIDIA's library
 * has none of these calls. They take the structs of nccl_ep.h, follow its rules, and may be captured in graphs.
 */
#ifndef LANEWAY_EXTENSIONS_H_
#define LANEWAY_EXTENSIONS_H_

#include <nccl_ep.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Both make E4M3 tokens. A token's value is its byte's times its block's scale. */
typedef enum {
  LANEWAY_QUANT_FP8_BLOCK128 = 1, /* an FP32 scale for 128 elements; `round_scales` makes it a power of two */
  LANEWAY_QUANT_MXFP8 = 2         /* a uint8 scale e, which means 2^(e - 127), for 32 elements */
} lanewayQuantization_t;

/* ncclEpDispatch of BF16 tokens that quantizes each once, before it crosses a link: in both algorithms, every layout
 * and both passes. H is a multiple of the block, and the BF16 row fits `max_token_bytes`. `outputs->tokens` is E4M3,
 * and `outputs->scales` has the same rows with a column for each block. `inputs->scales` is NULL and `quant_recipe` is
 * 0. */
ncclResult_t lanewayDispatchQuantized(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                                      const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layout_info,
                                      const ncclEpDispatchConfig_t* config, lanewayQuantization_t quantization,
                                      cudaStream_t stream);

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

/* HT in eager mode: says that the handle's routing brings at most `rows` rows, padding included. Until its next Update,
 * its dispatches take outputs of that many rows, never wait for the count, and may be captured. If more rows come than
 * an output has, the group fails. Local. */
ncclResult_t lanewayExpectRows(ncclEpHandle_t handle, size_t rows);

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
