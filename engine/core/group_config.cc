#include "engine/core/group_config.h"

#include <limits>
#include <utility>

#include "engine/core/versioned_struct.h"
#include "jit_templates/parameters.h"
#include "runtime/error.h"
#include "runtime/format.h"

namespace laneway {
namespace {

constexpr int kDefaultMaxTopk = 64;
// High throughput leaves most of the GPU to the work that it overlaps.
constexpr int kDefaultSms = 16;
constexpr uint64_t kNsPerMs = 1'000'000;
constexpr uint64_t kDefaultTimeoutNs = Communicator::kUsualTimeout.count();
// With masks a timeout fails nothing, and the others are waiting to go on.
constexpr uint64_t kMaskingTimeoutNs = kNsPerMs * 1000 * 100;
// About a century, which still fits a signed count of nanoseconds.
constexpr uint64_t kLongestTimeoutNs = uint64_t{1} << 62;

int bounded(const char* name, unsigned value, int64_t limit) {
  require(value >= 1 && value <= limit, "{} is {}, but it must be from 1 to the limit of {}.", name, value, limit);
  return static_cast<int>(value);
}

void resolveModes(const ncclEpGroupConfig_t& given, GroupConfig& config) {
  config.lowLatency = readEnum(given.algorithm, "algorithm", NCCL_EP_ALGO_HIGH_THROUGHPUT) == NCCL_EP_ALGO_LOW_LATENCY;
  config.flow = readEnum(given.ht_flow, "ht_flow", NCCL_EP_HT_FLOW_PULL_PUSH);
  config.counterPolicy = readEnum(given.meta_exchange_policy, "meta_exchange_policy", NCCL_EP_META_EXCHANGE_FORCE_SCAN);
  config.windowsRequired = readEnum(given.zero_copy, "zero_copy", NCCL_EP_ZERO_COPY_ON) == NCCL_EP_ZERO_COPY_ON;
  // One header ends before the second version with padding where this field lies.
  config.markUnusedRows = given.size < NCCL_EP_GROUP_CONFIG_V2_SIZE;
  config.dropOverflow =
      given.size >= NCCL_EP_FIELD_END(ncclEpGroupConfig_t, num_topk) &&
      readEnum(given.overflow_policy, "overflow_policy", NCCL_EP_OVERFLOW_DROP) == NCCL_EP_OVERFLOW_DROP;
  config.masks = config.lowLatency && given.enable_mask != 0;
  config.inboxBytes = config.lowLatency ? given.rdma_buffer_size : 0;
  requireUsage(
      !config.lowLatency || (config.flow == NCCL_EP_HT_FLOW_AUTO && config.counterPolicy == NCCL_EP_META_EXCHANGE_AUTO),
      "ht_flow and meta_exchange_policy must be 0 for the low-latency algorithm.");
  requireUsage(config.lowLatency || given.num_attn_ranks == 0,
               "num_attn_ranks is {}, but only the low-latency algorithm has attention ranks.", given.num_attn_ranks);
  requireUsage((given.alloc.alloc_fn == nullptr) == (given.alloc.free_fn == nullptr),
               "alloc has only one of alloc_fn and free_fn. Pass both or neither.");
}

// Of the releases whose device headers the kernels have been compiled with.
constexpr int kFirstNcclWithGpi = NCCL_VERSION(2, 30, 7);
constexpr int kFirstNcclWithEfa = NCCL_VERSION(2, 32, 3);

// High throughput crosses the network only on rails. Low latency sends each result straight to its home.
void resolveNetwork(const ncclEpGroupConfig_t& given, const Wiring& wiring, Settings& settings, GroupConfig& config) {
  const bool railsSuffice = !config.lowLatency || config.teamSize == 1;
  config.railsOnly = railsSuffice && wiring.railGin != GinBackend::kNone;
  config.gin = config.railsOnly ? wiring.railGin : wiring.fullGin;
  requireUsage(config.gin != GinBackend::kNone,
               "the low-latency algorithm needs GIN between every pair of ranks, but NCCL has it only along rails. "
               "Check NCCL_CROSS_NIC, or use the high-throughput algorithm.");
  requireUsage(config.gin <= GinBackend::kEfa,
               "NCCL uses GIN backend {}, which is newer than this build. Choose another with NCCL_GIN_TYPE.",
               static_cast<int>(config.gin));
  const int headers = ncclHeadersFor(wiring.ncclVersion).version;
  const bool efa = config.gin == GinBackend::kEfa;
  const int needed = std::max(NCCL_VERSION_CODE, efa ? kFirstNcclWithEfa : kFirstNcclWithGpi);
  requireUsage(supportsGin(wiring.ncclVersion, config.gin),
               "the process uses NCCL {}, but with GIN's {} backend this build needs {}{}{}. Or choose another backend "
               "with NCCL_GIN_TYPE.",
               ncclVersionText(wiring.ncclVersion), efa ? "EFA" : "GPI", ncclVersionText(needed),
               efa ? " or newer" : "", needed > NCCL_VERSION_CODE ? ", and must be made again with its headers" : "");
  if (const auto signals = settings.count("LANEWAY_EFA_SIGNALS", 1 << 20, std::to_string(config.mostEfaSignals)))
    config.mostEfaSignals = static_cast<int>(*signals);
  // That variable makes GIN take the kernels to have the loaded release's headers.
  requireUsage(headers / 100 == wiring.ncclVersion / 100 || !settings.flag("NCCL_DEV_API_JIT", false),
               "NCCL_DEV_API_JIT is on, but the kernels have the headers of NCCL {}, not {}. Unset it.",
               ncclVersionText(headers), ncclVersionText(wiring.ncclVersion));
  config.mostContexts = static_cast<int>(std::min<unsigned>(given.num_qp_per_rank, config.device.sms));
}

void resolveShape(const ncclEpGroupConfig_t& given, GroupConfig& config) {
  config.experts = bounded("num_experts", given.num_experts, kMaxExperts);
  require(given.num_attn_ranks < static_cast<unsigned>(config.ranks),
          "num_attn_ranks is {}, which leaves none of the {} ranks for the experts.", given.num_attn_ranks,
          config.ranks);
  config.attentionRanks = static_cast<int>(given.num_attn_ranks);
  config.maxTokens = bounded("max_dispatch_tokens_per_rank", given.max_dispatch_tokens_per_rank,
                             config.lowLatency ? kMaxLowLatencyTokens : kMaxTokens);
  config.maxRowBytes = bounded("max_token_bytes", given.max_token_bytes, kMaxRowBytes);
  config.topkGiven = given.num_topk != 0;
  config.maxTopk = given.num_topk == 0 ? kDefaultMaxTopk : bounded("num_topk", given.num_topk, kMaxTopk);
  require(given.num_topk <= given.num_experts, "num_topk is {}, but there are only {} experts.", given.num_topk,
          given.num_experts);
}

void resolvePlacement(const lanewayGroupOptions_t& options, GroupConfig& config) {
  const int mostSpare = kMaxSlots / config.expertRanks() - config.localExperts();
  require(std::cmp_less_equal(options.spare_slots, mostSpare),
          "options.spare_slots is {}, but the limit of {} slots on all ranks leaves room for {}.", options.spare_slots,
          kMaxSlots, mostSpare);
  config.spareSlots = static_cast<int>(options.spare_slots);
  config.tables = options.tables != 0 || config.spareSlots != 0;
  config.askedSum = readEnum(options.sum, "options.sum", LANEWAY_SUM_INVARIANT);
  // With replicas, the rank that sums a row by rank would depend on the other tokens.
  const bool mayHaveReplicas = config.tables && config.slots() > config.experts;
  config.invariant = !config.lowLatency &&
                     (config.askedSum == LANEWAY_SUM_AUTO ? mayHaveReplicas : config.askedSum == LANEWAY_SUM_INVARIANT);
}

void resolveCapacity(const ncclEpGroupConfig_t& given, GroupConfig& config) {
  require(config.maxRowBytes % kVectorBytes == 0, "max_token_bytes is {}, but it must be a multiple of {}.",
          config.maxRowBytes, kVectorBytes);
  const int64_t mostRows = int64_t{config.ranks} * config.maxTokens * std::min(config.maxTopk, config.localExperts());
  require(mostRows <= kMaxRows,
          "{} ranks of {} tokens at top-{} could send one rank {} rows, but the limit is {}. Lower "
          "max_dispatch_tokens_per_rank or num_topk.",
          config.ranks, config.maxTokens, config.maxTopk, mostRows, kMaxRows);
  constexpr int32_t kMost = std::numeric_limits<int32_t>::max();
  config.eager = given.max_recv_tokens_per_rank == 0;
  requireUsage(!config.eager || !config.dropOverflow,
               "NCCL_EP_OVERFLOW_DROP needs a max_recv_tokens_per_rank, but that is 0, which means eager mode.");
  config.capacity = config.eager ? kMost : bounded("max_recv_tokens_per_rank", given.max_recv_tokens_per_rank, kMost);
  require(config.capacity >= config.maxTokens,
          "max_recv_tokens_per_rank is {}, but it must be at least max_dispatch_tokens_per_rank, {}.", config.capacity,
          config.maxTokens);
}

// A push moves while late ranks are still on their way, and saves a round trip. Without a link it is only a second
// copy.
void resolvePaths(Settings& settings, GroupConfig& config) {
  config.pushes = settings.flag("LANEWAY_PUSH", !config.link.sharedGpu);
  if (const auto tokens = settings.number("LANEWAY_TAGGED_TOKENS", 0, kMaxLowLatencyTokens, "the link model's choice"))
    config.taggedTokens = static_cast<int>(*tokens);
}

void resolveDevice(const DeviceLimits& device, Settings& settings, GroupConfig& config) {
  config.device = device;
  config.actsAs = device.architecture;
  const auto given = settings.number("LANEWAY_ACT_AS", kOldestArchitecture, device.architecture, "the GPU's own");
  if (!given) return;
  config.actsAs = static_cast<int>(*given);
  config.device.sharedBytes = std::min(device.sharedBytes, sharedBytesOf(config.actsAs));
}

uint64_t resolveTimeout(uint64_t givenNs, uint64_t defaultNs, Settings& settings) {
  const uint64_t configured = givenNs == 0 ? defaultNs : std::min(givenNs, kLongestTimeoutNs);
  const auto milliseconds = settings.count("NCCL_EP_TIMEOUT_MS", kLongestTimeoutNs / kNsPerMs,
                                           formatted("{} ms", static_cast<double>(configured) / kNsPerMs));
  return milliseconds ? *milliseconds * kNsPerMs : configured;
}

}  // namespace

// GPI came with 2.30.7, and has changed its descriptors between releases that tell its plugin the same version.
bool supportsGin(int ncclVersion, GinBackend gin) {
  const int headers = ncclHeadersFor(ncclVersion).version;
  if (gin == GinBackend::kGpi) return headers == ncclVersion && headers >= kFirstNcclWithGpi;
  return gin != GinBackend::kEfa || headers >= kFirstNcclWithEfa;
}

bool wantsSummary(Settings& settings) {
  const bool debug = settings.flag("NCCL_EP_DEBUG", false);
  return settings.flag("NCCL_EP_ENV_VERBOSE", false) || debug;
}

void requireArchitecture(const DeviceLimits& device) {
  requireUsage(device.architecture >= kOldestArchitecture, "the GPU is sm_{}, but Laneway needs sm_{} or newer.",
               device.architecture, kOldestArchitecture);
}

GroupConfig resolveGroupConfig(const ncclEpGroupConfig_t& given, const Wiring& wiring, const DeviceLimits& device,
                               Settings& settings, const lanewayGroupOptions_t& options) {
  requireUsage(wiring.ranks <= kMaxRanks, "the communicator has {} ranks, but the limit is {}.", wiring.ranks,
               kMaxRanks);
  requireArchitecture(device);
  GroupConfig config;
  config.ranks = wiring.ranks;
  config.teamSize = wiring.teamSize;
  config.ncclVersion = wiring.ncclVersion;
  resolveDevice(device, settings, config);
  resolveModes(given, config);
  if (config.acrossTeams()) resolveNetwork(given, wiring, settings, config);
  resolveShape(given, config);
  resolvePlacement(options, config);
  if (!config.lowLatency) resolveCapacity(given, config);
  SmRequest request{given.max_num_sms, given.dispatch_num_sms, given.combine_num_sms, given.dispatch_bwd_num_sms,
                    given.combine_bwd_num_sms};
  if (config.lowLatency) request.dispatchBackward = request.combineBackward = 0;
  config.sms = resolveSmBudget(request, config.lowLatency ? device.sms : kDefaultSms, device.sms, settings);
  if (config.lowLatency) {
    config.sms.dispatchBackward = config.sms.dispatch;
    config.sms.combineBackward = config.sms.combine;
  }
  config.timeoutNs = resolveTimeout(given.timeout_ns, config.masks ? kMaskingTimeoutNs : kDefaultTimeoutNs, settings);
  config.link = resolveLinkModel(wiring, config.actsAs, settings);
  config.pacing = resolvePacing(wiring, settings);
  if (config.lowLatency) resolvePaths(settings, config);
  config.clip = settings.flag("LANEWAY_CLIP", LANEWAY_CLIP_BY_DEFAULT);
  config.lineInfo = settings.flag("LANEWAY_LINE_INFO", false);
  return config;
}

// A timeout that suits kernels may be less than NCCL takes over a healthy registration.
Duration resolveSetUpTimeout(uint64_t givenNs, Settings& settings) {
  constexpr Duration kShortest = std::chrono::seconds(5);
  Settings reportedElsewhere = settings;
  const Duration usual = std::max(kShortest, Duration(resolveTimeout(givenNs, kDefaultTimeoutNs, reportedElsewhere)));
  const auto milliseconds =
      settings.count("LANEWAY_SETUP_TIMEOUT_MS", kLongestTimeoutNs / kNsPerMs, formatted("{:g} s", secondsIn(usual)));
  return milliseconds ? Duration(*milliseconds * kNsPerMs) : usual;
}

AgreedValues agreedValues(const GroupConfig& config) {
  const auto entry = [](const char* name, auto value) { return AgreedValue{name, static_cast<uint64_t>(value)}; };
  return {entry("algorithm", config.lowLatency ? NCCL_EP_ALGO_LOW_LATENCY : NCCL_EP_ALGO_HIGH_THROUGHPUT),
          entry("enable_mask", config.masks),
          entry("num_attn_ranks", config.attentionRanks),
          entry("the size of the buffers (rdma_buffer_size, or the handle's layout and top-k)", config.inboxBytes),
          entry("num_experts", config.experts),
          entry("options.spare_slots", config.spareSlots),
          entry("options.tables", config.tables),
          entry("options.sum", config.askedSum),
          entry("max_dispatch_tokens_per_rank", config.maxTokens),
          entry("max_recv_tokens_per_rank", config.eager ? 0 : config.capacity),
          entry("max_token_bytes", config.maxRowBytes),
          entry("num_topk", config.topkGiven ? config.maxTopk : 0),
          entry("the dispatch SM count (max_num_sms, dispatch_num_sms, NCCL_EP_COMM_SMS or NCCL_EP_DISPATCH_SMS)",
                config.sms.dispatch),
          entry("the combine SM count (max_num_sms, combine_num_sms, NCCL_EP_COMM_SMS or NCCL_EP_COMBINE_SMS)",
                config.sms.combine),
          entry("dispatch_bwd_num_sms or NCCL_EP_DISPATCH_BWD_SMS", config.sms.dispatchBackward),
          entry("combine_bwd_num_sms or NCCL_EP_COMBINE_BWD_SMS", config.sms.combineBackward),
          entry("timeout_ns or NCCL_EP_TIMEOUT_MS", config.timeoutNs),
          entry("LANEWAY_CLIP", config.clip),
          entry("the link's MB/s (LANEWAY_LINK_GBPS, or 0 on a shared GPU)",
                config.link.sharedGpu ? 0 : config.link.bytesIn(1)),
          entry("whether LANEWAY_PACE_GBPS or LANEWAY_PACE_LATENCY_US is set", config.pacing.wanted()),
          entry("LANEWAY_PUSH", config.pushes),
          entry("LANEWAY_TAGGED_TOKENS", config.taggedTokens.value_or(kMaxLowLatencyTokens + 1)),
          entry("overflow_policy", config.dropOverflow ? NCCL_EP_OVERFLOW_DROP : NCCL_EP_OVERFLOW_TRAP),
          entry("zero_copy", config.windowsRequired ? NCCL_EP_ZERO_COPY_ON : NCCL_EP_ZERO_COPY_AUTO),
          entry("ht_flow", config.flow),
          entry("meta_exchange_policy", config.counterPolicy),
          entry("num_qp_per_rank", config.mostContexts),
          entry("LANEWAY_EFA_SIGNALS", config.mostEfaSignals),
          entry("the GPU's shared memory per block", config.device.sharedBytes)};
}

}  // namespace laneway
