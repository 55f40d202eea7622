/*
 * Where the experts lie, and how an expert's rows are split among its replicas. NVIDIA's library has none of these
 * calls. laneway/extensions.h includes this file.
 *
 * A slot holds the weights of one expert. Each of the R ranks with experts has L = ceil(E / R) + `spare_slots` of them.
 * Wherever nccl_ep.h speaks of a local expert, it means a slot. Without a table the experts are dealt in order, the
 * first E % R ranks take one more than the others, and the remaining slots are empty.
 */
#ifndef LANEWAY_PLACEMENT_H_
#define LANEWAY_PLACEMENT_H_

#include <nccl_ep.h>

#ifdef __cplusplus
extern "C" {
#endif

/* How an expert-major combine adds a token's rows. */
typedef enum {
  LANEWAY_SUM_AUTO = 0, /* INVARIANT in a group with tables that has more slots than experts, otherwise BY_RANK */
  /* HT adds and rounds the rows that a token has on one rank, so that one row crosses the link. LL ignores it. */
  LANEWAY_SUM_BY_RANK = 1,
  /* All K rows go home, and are added there in column order, as LL always does. The sum then has the same bits for any
   * ranks, teams, placement and batch. It has those of LL too, unless the token names an expert twice, whose weights HT
   * adds first. A group that asks for it takes only expert-major handles. */
  LANEWAY_SUM_INVARIANT = 2
} lanewaySum_t;

/* Fields that are 0 change nothing. All must be equal on all ranks. */
typedef struct {
  unsigned int size; /* its sizeof */
  /* If not 0, the group's handles take tables. NCCL_EP_EXPERT_ID_GLOBAL then gives a slot's index in the table. */
  unsigned int tables;
  unsigned int spare_slots; /* on each rank; any implies `tables` */
  lanewaySum_t sum;
} lanewayGroupOptions_t;

/* ncclEpCreateGroup with `options`, which may be NULL. */
ncclResult_t lanewayCreateGroup(ncclEpGroup_t* ep_group, ncclComm_t comm, const ncclEpGroupConfig_t* config,
                                const lanewayGroupOptions_t* options);

/* Which of an expert's replicas gets a row. Replicas are ordered by their slot's number on its rank, and then by rank.
 * Those on a masked rank do not count, and nor does a second one on the same rank. */
typedef enum {
  LANEWAY_SPLIT_AUTO = 0,  /* BY_BATCH in HT's expert-major layout, otherwise FIRST */
  LANEWAY_SPLIT_FIRST = 1, /* the first */
  LANEWAY_SPLIT_EVEN = 2,  /* they take turns: of n, token t of rank r goes to replica (r + t) % n */
  /* HT: routing gives each a quota of this batch's rows, so that the ranks get about equally many. Unless the sum is
   * invariant, a token's last bits then depend on the other tokens. */
  LANEWAY_SPLIT_BY_BATCH = 3
} lanewaySplit_t;

/* Gives the handle's next routings a table, or with NULL takes it away. `table` is int32 [R, L] on the device, and has
 * the expert of each slot, or -1. Each HT Update and LL dispatch reads it when it runs, so it must outlive them and may
 * be rewritten between them, also between the replays of a graph. Later calls follow the routing, not the table.
 *
 * Local, but all ranks must have the same table and split. If they differ, or if the table leaves an expert out or
 * names one beyond E, the group fails with LANEWAY_INCIDENT_BAD_TABLE. */
ncclResult_t lanewaySetPlacement(ncclEpHandle_t handle, const ncclEpTensor_t* table, lanewaySplit_t split);

/* Fills `table`, [ranks, L], so that the ranks' loads are even. `tokens[i]` counts for expert `experts[i]`, or for none
 * if that is -1. So pass all ranks' `expert_tokens` or counters, and the table under which they were counted. If
 * `experts` is NULL, `tokens[i]` counts for expert i. All three are on the host. It needs no group and no GPU, and the
 * same input gives the same table on every rank.
 *
 * `min_replicas` is 1, or 2 for a table that outlives any one rank. That takes 2 E slots, and balances less well. */
ncclResult_t lanewayChoosePlacement(const int64_t* tokens, const int32_t* experts, size_t count, int num_experts,
                                    int ranks, int spare_slots, int min_replicas, int32_t* table);

#ifdef __cplusplus
}
#endif

#endif
