#include "tools/baselines/other_library.h"

#include <algorithm>

#include "tools/baselines/loose_checks.h"
#include "tools/baselines/meeting_scope.h"
#include "tools/workload/graph.h"

namespace laneway {
namespace {

using Pairs = std::vector<std::pair<double, double>>;

// The ids and weights of a flat or rank-major row.
Pairs wantedColumns(const Workload& workload, int rank, const ReceivedRow& row) {
  const Shape& shape = workload.shape();
  Pairs columns;
  for (const Choice& choice : row.choices) columns.emplace_back(choice.expert, choice.weight);
  for (int column = 0; column < shape.topk && shape.lowLatency; ++column) {
    const int64_t id = workload.ids(row.home, row.token)[column];
    columns.emplace_back(shape.rankOf(id) == rank ? id % shape.localExperts() : -1,
                         workload.weight(row.home, row.token, column));
  }
  columns.resize(shape.topk, {-1, 0});
  return columns;
}

class OtherContender : public Contender {
 public:
  OtherContender(const OtherLibrary& library, const Rank& rank, Layer& layer, bool countersInDispatch)
      : library_(library),
        rank_(rank),
        layer_(layer),
        shape_(layer.workload().shape()),
        countersInDispatch_(countersInDispatch || shape_.lowLatency) {}

  ~OtherContender() override {
    if (std::uncaught_exceptions() != 0 && !refused_) return;
    const MeetingScope meeting(rank_);
    if (handle_ != nullptr) library_.ncclEpHandleDestroy(handle_);
    if (group_ != nullptr) library_.ncclEpGroupDestroy(group_);
  }

  void start(const ncclEpGroupConfig_t& config) {
    const ncclEpHandleConfig_t handleConfig = handleConfigFor(shape_);
    create(group_, "ncclEpCreateGroup", [&] { return library_.ncclEpCreateGroup(&group_, rank_.comm(), &config); });
    create(handle_, "ncclEpInitHandle", [&] {
      return library_.ncclEpInitHandle(&handle_, group_, shape_.layout(), &handleConfig, shape_.topk, nullptr);
    });
    route();
    if (rank_.meetsOnHost()) {
      loadKernels(kDispatchStep);
      // The interface lets a library leave part of the routing to the next dispatch, and that one never ran.
      route();
    }
    queue(kDispatchStep);
    rank_.stream().synchronize();
    rank_.meet();
    if (rank_.meetsOnHost()) loadKernels(kCombineStep);
    queue(kCombineStep);
    rank_.stream().synchronize();
  }

  void queue(Step step) override {
    CUstream stream = rank_.stream().get();
    const auto call = [](const char* name, ncclResult_t result) {
      expect(result == ncclSuccess, "{} returned {}", name, static_cast<int>(result));
    };
    if (step == kRouteStep) {
      const auto* counters = countersInDispatch_ ? nullptr : &layer_.updateCounters.info;
      return call("ncclEpUpdateHandle", library_.ncclEpUpdateHandle(handle_, layer_.ids.get(), counters, stream));
    }
    if (step == kDispatchStep) {
      const auto* counters = countersInDispatch_ ? &layer_.dispatchCounters.info : nullptr;
      call("ncclEpDispatch", library_.ncclEpDispatch(handle_, &layer_.dispatchInputs, &layer_.dispatchOutputs, counters,
                                                     &layer_.dispatchConfig, stream));
    } else {
      call("ncclEpCombine", library_.ncclEpCombine(handle_, &layer_.combineInputs, &layer_.combineOutputs,
                                                   &layer_.combineConfig, stream));
    }
    call("ncclEpComplete", library_.ncclEpComplete(handle_, nullptr, stream));
  }

  void check(Step step) override {
    if (step == kRouteStep) return countersInDispatch_ ? void() : layer_.checkUpdate();
    if (step == kCombineStep) return checkSumsLoosely(layer_.combined, layer_.reference(), rank_.index());
    const Received& received = layer_.reference().received(rank_.index());
    const std::vector<ReceivedRow> rows = checkRowsLoosely(layer_.receivedTokens, layer_.workload(), received.rows);
    if (countersInDispatch_) {
      expect(std::ranges::equal(layer_.dispatchCounters.expertRows.readNumbers(), received.rowsAfterDispatch),
             "the row counters are wrong");
    }
    if (!shape_.expertMajor) checkColumns(rows);
    if (shape_.expertMajor && !shape_.lowLatency) checkRowWeights(rows);
    writeResults(layer_.results, layer_.reference(), rows);
    layer_.combined.poison();
  }

 private:
  void route() {
    {
      const MeetingScope meeting(rank_);
      queue(kRouteStep);
    }
    rank_.stream().synchronize();
    rank_.meet();
  }

  // A capture makes the library load its kernels, which could not happen while a peer's spin. The ranks take turns,
  // since one rank's loading breaks another's capture.
  void loadKernels(Step step) {
    for (int turn = 0; turn < rank_.ranks(); ++turn) {
      if (turn == rank_.index()) Graph(rank_, [&] { queue(step); });
      rank_.meet();
    }
  }

  // A library may leave half of an object behind when it refuses.
  template <class Object, class Make>
  void create(Object& object, const char* name, Make make) {
    rank_.meet();
    ncclResult_t own = ncclSuccess;
    {
      const MeetingScope meeting(rank_);
      own = make();
    }
    for (const auto& results : rank_.gather(std::vector{own})) {
      if (results[0] == ncclSuccess) continue;
      object = nullptr;
      refused_ = true;
      throw Refusal(formatted("its {} returned {}", name, static_cast<int>(results[0])));
    }
    rank_.meet();
  }

  void checkColumns(const std::vector<ReceivedRow>& rows) const {
    const std::vector<double> ids = layer_.receivedIds.readNumbers();
    const std::vector<double> weights = layer_.receivedWeights.readNumbers();
    for (size_t index = 0; index < rows.size(); ++index) {
      if (!rows[index].real()) continue;
      Pairs found;
      for (size_t at = index * shape_.topk; at < (index + 1) * shape_.topk; ++at)
        found.emplace_back(ids[at], weights[at]);
      // A flat row's experts may come in any order.
      std::sort(found.begin(), found.begin() + std::ssize(rows[index].choices));
      expect(found == wantedColumns(layer_.workload(), rank_.index(), rows[index]),
             "received row {} has wrong ids or weights", index);
    }
  }

  void checkRowWeights(const std::vector<ReceivedRow>& rows) const {
    const std::vector<double> weights = layer_.receivedWeights.readNumbers();
    for (size_t index = 0; index < rows.size(); ++index) {
      expect(weights[index] == (rows[index].real() ? rows[index].choices[0].weight : 0),
             "received row {} has a wrong weight", index);
    }
  }

  const OtherLibrary& library_;
  const Rank& rank_;
  Layer& layer_;
  Shape shape_;
  bool countersInDispatch_;
  ncclEpGroup_t group_ = nullptr;
  ncclEpHandle_t handle_ = nullptr;
  bool refused_ = false;
};

}  // namespace

OtherLibrary::OtherLibrary(const std::filesystem::path& file)
    : library(file, "--against takes the path of a libnccl_ep.so.") {}

std::string OtherLibrary::version() const {
  int code = 0;
  ncclEpGetVersion(&code);
  return formatted("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

std::unique_ptr<Contender> runWith(const OtherLibrary& library, const Rank& rank, Layer& layer,
                                   const ncclEpGroupConfig_t& config, bool countersInDispatch) {
  const Shape& shape = layer.workload().shape();
  if (shape.takesTables()) throw Refusal("nccl_ep.h has no call for a placement table");
  if (shape.slots() != shape.experts)
    throw Refusal(formatted("NCCL EP cannot share {} experts evenly among {} ranks", shape.experts, shape.ranks));
  auto contender = std::make_unique<OtherContender>(library, rank, layer, countersInDispatch);
  contender->start(config);
  return contender;
}

}  // namespace laneway
