#include "engine/core/agreement.h"

#include <algorithm>
#include <optional>
#include <random>

#include "runtime/embedded_sources.h"
#include "runtime/error.h"

namespace laneway {

void judge(std::span<const Verdict> verdicts) {
  for (size_t rank = 1; rank < verdicts.size(); ++rank) {
    requireUsage(verdicts[rank].build == verdicts[0].build,
                 "ranks 0 and {} run different builds of Laneway. Install the same one everywhere.", rank);
  }
  for (size_t rank = 0; rank < verdicts.size(); ++rank) {
    const Verdict& verdict = verdicts[rank];
    if (verdict.result != ncclSuccess) fail(verdict.result, "on rank {}, {}", rank, verdict.message.data());
  }
  const AgreedValues names = agreedValues({});
  for (size_t index = 0; index < names.size(); ++index) {
    for (size_t rank = 1; rank < verdicts.size(); ++rank) {
      requireUsage(verdicts[rank].values[index] == verdicts[0].values[index],
                   "{} is {} on rank 0 but {} on rank {}. It must be equal on all ranks.", names[index].name,
                   verdicts[0].values[index], verdicts[rank].values[index], rank);
    }
  }
}

uint64_t agree(Mailbox& mailbox, const GroupConfig& config, const std::function<void()>& step) {
  Verdict own;
  std::optional<Error> ownError;
  try {
    step();
  } catch (...) {
    ownError = currentError();
    own.result = ownError->code();
    std::string_view(ownError->what()).copy(own.message.data(), own.message.size() - 1);
  }
  const size_t half = own.build.size() / 2;
  embeddedSources().digest.copy(own.build.data(), half);
  hostDigest().copy(own.build.data() + half, half);
  std::ranges::transform(agreedValues(config), own.values.begin(), &AgreedValue::value);
  std::random_device random;
  own.groupId = uint64_t{random()} << 32 | random();

  // A rank's own error says more than any that follows from it, and is not cut to the size of a letter.
  std::vector<Verdict> verdicts;
  try {
    verdicts = mailbox.exchange(own);
  } catch (const Error&) {
    if (!ownError) throw;
  }
  if (ownError) throw Error(*ownError);
  judge(verdicts);
  return verdicts[0].groupId;
}

void awaitAllReady(Mailbox& mailbox, const std::function<bool(Duration)>& readyWithin) {
  for (const Deadline deadline(Communicator::kUsualTimeout);;) {
    const std::vector<uint8_t> ready = mailbox.exchange<uint8_t>(readyWithin(std::chrono::milliseconds(200)) ? 1 : 0);
    const auto busy = std::ranges::find(ready, 0);
    if (busy == ready.end()) return;
    if (deadline.left() == Duration::zero())
      fail(ncclRemoteError, "rank {} has been compiling for {:g} s.", busy - ready.begin(),
           secondsIn(Communicator::kUsualTimeout));
  }
}

}  // namespace laneway
