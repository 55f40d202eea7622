#include "tools/time_model.h"

#include <cmath>

#include "engine/ht/call_plan.h"

namespace laneway {
namespace {

// The time of one step of a lane if only one thing held it back. The numbers are microseconds in the scale model.
struct Bounds {
  double link = 0;
  double ports = 0;  // through which an SM's stores and requests leave
  double producers = 0;
  double consumers = 0;
  double ring = 0;

  // Bounds that lie close together delay each other.
  double joined() const {
    constexpr double kSharpness = 12;
    double sum = 0;
    for (const double us : {link, ports, producers, consumers, ring}) sum += std::pow(us, kSharpness);
    return std::pow(sum, 1 / kSharpness);
  }
};

// What one rank does for each token of its batch, on average. In an invariant combine each row arrives on its own.
struct Work {
  Work(const Case& chosen, const Traffic& traffic, bool eachRow)
      : remote((eachRow ? traffic.remoteRows : traffic.remoteArrivals) / chosen.tokens),
        arrivals(eachRow ? traffic.rows / chosen.tokens
                         : remote * chosen.shape.ranks / std::max(chosen.shape.ranks - 1, 1)),
        rows(chosen.shape.expertMajor ? traffic.rows / chosen.tokens : arrivals),
        jobs(traffic.remoteArrivals / chosen.tokens) {}

  double remote;    // tokens that arrive over the link
  double arrivals;  // with the rank's own
  double rows;
  double jobs;  // for other ranks: one for all of a token's rows
};

double portUs(double storedBytes, double loadedBytes) {
  constexpr double kBytesPerUs = 55e3;
  constexpr double kRequestShare = 0.125;
  return (storedBytes + kRequestShare * loadedBytes) / kBytesPerUs;
}

Bounds dispatchBounds(const ht::PipePlan& pipe, const Work& work, double tripUs) {
  constexpr double kStageUs = 4;
  constexpr double kPullUs = 2.5;
  constexpr double kCycleUs = 10;
  const double record = pipe.tiling.recordBytes;
  return {.ports = portUs((1 + work.rows) * record, (1 + work.remote) * record),
          .producers = kStageUs / pipe.crew.producers,
          .consumers = work.remote * (kPullUs + tripUs) / (pipe.crew.consumers * pipe.trays.bundle),
          .ring = (kCycleUs + 2 * tripUs) / pipe.ring.depth};
}

Bounds combineBounds(const ht::PipePlan& pipe, const Work& work, double tripUs) {
  constexpr double kPushUs = 3;
  constexpr double kPassUs = 1;
  constexpr double kCycleUs = 15;
  const double record = pipe.tiling.tileBytes;
  // For each row of a term but the first. A bundle does not share this time.
  const double addUs = 2.3 + record / 6000;
  const double pushing = work.jobs * (kPushUs + tripUs) / pipe.trays.bundle + (work.rows - work.arrivals) * addUs;
  return {.ports = portUs((1 + work.remote) * record, (work.rows + work.arrivals) * record),
          .producers = pushing / pipe.crew.producers,
          .consumers = kPassUs * (1 + record / kPassBytes) / pipe.crew.consumers,
          .ring = (kCycleUs + 2 * tripUs) / pipe.ring.depth};
}

}  // namespace

double predictUs(Step step, const Case& chosen, const ht::Plan& group, const Traffic& traffic, const LinkModel& link) {
  const Shape& shape = chosen.shape;
  const bool dispatches = step == kDispatchStep;
  ht::CallShape call = combinedShape(chosen);
  if (dispatches) {
    call.rows = dispatchedRows(shape);
    call.entry = Entry::kDispatch;
  }
  const ht::PipePlan pipe = dispatches ? ht::planDispatch(group, call).pipe : ht::planCombine(group, call).pipe;
  const int lanes = dispatches ? group.config.sms.dispatch : group.config.sms.combine;
  const double steps = 1.0 * divideUp(chosen.tokens, lanes) * pipe.tiling.tiles;
  const Work work(chosen, traffic, /*eachRow=*/!dispatches && shape.sumsAtHome());
  Bounds bounds = (dispatches ? dispatchBounds : combineBounds)(pipe, work, link.roundTripUs);
  bounds.link = traffic.bytes[step].nvlink / steps / (link.gbPerS * 1000 * (dispatches ? kLoadsShare : 1));
  const double fillingUs = dispatches ? 18 : 26;
  return fillingUs + 2 * link.roundTripUs + steps * bounds.joined();
}

}  // namespace laneway
