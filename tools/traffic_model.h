// The bytes that each call moves over NVLink and over the network, worked out from a routing.
#pragma once

#include "engine/ht/call_plan.h"
#include "tools/case.h"

namespace laneway {

// The mean over the ranks of what each sends. Flags and signals are left out.
struct LinkBytes {
  double nvlink = 0;
  double network = 0;
  double networkRows = 0;  // the part of that which is rows and their scales
};

// How often a rank's tokens name the other teams: once for each team, for each rank there, and for each column.
struct Crossings {
  double teams = 0;
  double ranks = 0;
  double columns = 0;
};

struct Traffic {
  PerStep<LinkBytes> bytes;
  Crossings crossings;
  double remoteArrivals = 0;  // tokens that come to a rank from the others
  double rows = 0;            // that a rank's experts compute
  double remoteRows = 0;      // of those, for the other ranks' tokens
};

// A dispatched row and its scales.
RowSizes dispatchedRows(const Shape& shape);

// A plain forward combine of the case's batch.
HandleShape handleShapeOf(const Case& chosen);
ht::CallShape combinedShape(const Case& chosen);

// The means are over the ranks that have tokens in `routed`, which is the case's routing.
Traffic modelTraffic(const Case& chosen, const GroupConfig& config, const Workload& routed);

}  // namespace laneway
