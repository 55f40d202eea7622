// A whole layer is trained for one step. Its gradients must be the slopes of a loss that is worked out without the
// library, and must have the same bits on every run.
#include <cmath>
#include <random>

#include "tests/scenarios/common.h"

namespace laneway {
namespace {

constexpr Shape kShape{.tokens = 6, .hidden = 8, .experts = 8, .topk = 3, .dtype = ncclFloat32, .alignment = 4};
constexpr size_t kHidden = kShape.hidden;
constexpr size_t kTopk = kShape.topk;
constexpr size_t kMatrix = kHidden * kHidden;
using Numbers = std::vector<double>;

// Token t of all ranks gives the sum over its columns k of weights[t][k] tanh(matrices[expert] tokens[t]). The loss is
// the dot product of those sums with `direction`.
struct Model {
  explicit Model(uint64_t seed) : routing(kShape, seed) {
    std::mt19937_64 random(seed);
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (Numbers* numbers : {&tokens, &weights, &matrices, &direction})
      std::ranges::generate(*numbers, [&] { return uniform(random); });
    for (int home = 0; home < kShape.ranks; ++home) routing.ids(home)[home] = -1;
  }

  Numbers expert(int64_t id, const double* token) const {
    Numbers result(kHidden);
    for (size_t index = 0; index < kMatrix; ++index)
      result[index / kHidden] += matrices[id * kMatrix + index] * token[index % kHidden];
    for (double& value : result) value = std::tanh(value);
    return result;
  }

  double loss() const {
    double sum = 0;
    for (size_t index = 0; index < weights.size(); ++index) {
      const size_t token = index / kTopk;
      const int64_t id = routing.ids(static_cast<int>(token) / kShape.tokens)[index % (kShape.tokens * kTopk)];
      if (id < 0) continue;
      const Numbers result = expert(id, &tokens[token * kHidden]);
      for (size_t at = 0; at < kHidden; ++at) sum += weights[index] * result[at] * direction[token * kHidden + at];
    }
    return sum;
  }

  double slope(double& parameter) const {
    constexpr double kStep = 1e-5;
    const double before = parameter;
    parameter = before + kStep;
    const double above = loss();
    parameter = before - kStep;
    const double below = loss();
    parameter = before;
    return (above - below) / (2 * kStep);
  }

  Workload routing;
  Numbers tokens = Numbers(kHidden * kShape.ranks * kShape.tokens);
  Numbers weights = Numbers(kTopk * kShape.ranks * kShape.tokens);
  Numbers matrices = Numbers(kMatrix * kShape.experts);
  Numbers direction = tokens;
};

// One rank's.
struct Gradients {
  Numbers tokens;
  Numbers weights;
  Numbers matrices = Numbers(kMatrix * kShape.localExperts());
  bool operator==(const Gradients&) const = default;
};

// One rank's step. The experts run on the host, and know of a row only what the library has told them.
class Step {
 public:
  Step(const Trial& trial, const Model& model, Shape shape, int sms)
      : trial_(trial),
        model_(model),
        shape_(shape),
        group_(createGroup(trial.rank, testConfigFor(shape, sms))),
        handle_(initHandle(group_, shape)),
        forward_(trial.rank, workloadFor(/*backward=*/false)),
        backward_(trial.rank, workloadFor(/*backward=*/true)) {}

  Gradients run() {
    writeOwnPart(forward_.tokens, model_.tokens);
    writeOwnPart(forward_.weights, model_.weights);
    writeOwnPart(backward_.tokens, model_.direction);
    call(forward_, &Layer::update);
    call(forward_, &Layer::dispatch);
    runExperts();
    call(forward_, &Layer::combine);
    checkLoss();

    const ncclEpCombineInputs_t gradientRows = backward_.combineInputs;
    if (shape_.weighted) backward_.combineInputs = forward_.combineInputs;
    call(backward_, &Layer::dispatch);
    backward_.combineInputs = gradientRows;
    Gradients gradients;
    runExpertsBackward(gradients.matrices);
    call(backward_, &Layer::combine);
    gradients.tokens = backward_.combined.readNumbers();
    gradients.weights = backward_.weightGradients.readNumbers();
    trial_.rank.meet();
    return gradients;
  }

 private:
  // An expert's use of a row. `place` is that of its weight.
  struct Use {
    size_t row;
    size_t place;
    int expert;
    double weight;  // 1 if the library applies it
    Numbers result;
  };

  Workload workloadFor(bool backward) const {
    Shape shape = shape_;
    shape.backward = backward;
    return model_.routing.routedAs(shape);
  }

  size_t firstOwn(const Numbers& all) const { return all.size() / kShape.ranks * trial_.rank.index(); }
  int64_t globalId(int expert) const { return trial_.rank.index() * kShape.localExperts() + expert; }
  void writeOwnPart(const DeviceTensor& tensor, const Numbers& all) const {
    tensor.writeNumbers([&](size_t index) { return all[firstOwn(all) + index]; });
  }

  void call(const Layer& layer, void (Layer::*operation)(const OwnedHandle&) const) const {
    trial_.rank.meet();
    (layer.*operation)(handle_);
    trial_.rank.meet();
  }

  void runExperts() {
    rows_ = forward_.receivedTokens.readNumbers();
    const Numbers weights = forward_.receivedWeights.readNumbers();
    const Numbers ids = forward_.receivedIds.readNumbers();
    const Numbers offsets = forward_.dispatchCounters.offsets.readNumbers();
    const size_t columns = shape_.expertMajor ? 1 : kTopk;
    Numbers results(rows_.size());
    for (size_t place = 0; place < columns * static_cast<size_t>(forward_.dispatchCounters.total.readNumbers()[0]);
         ++place) {
      const size_t row = place / columns;
      const int expert = shape_.expertMajor
                             ? static_cast<int>(std::ranges::upper_bound(offsets, row) - offsets.begin()) - 1
                             : static_cast<int>(ids[place]);
      if (expert < 0) continue;
      const Use& use = uses_.emplace_back(Use{row, place, expert, shape_.weighted ? 1 : weights[place],
                                              model_.expert(globalId(expert), &rows_[row * kHidden])});
      for (size_t at = 0; at < kHidden; ++at) results[row * kHidden + at] += use.weight * use.result[at];
    }
    forward_.results.writeNumbers([&](size_t index) { return results[index]; });
    if (shape_.weighted) forward_.combineInputs.topk_weights = forward_.receivedWeights.get();
  }

  void checkLoss() const {
    constexpr double kUnit = 1e-9;
    const Numbers sums = forward_.combined.readNumbers();
    double own = 0;
    for (size_t index = 0; index < sums.size(); ++index)
      own += sums[index] * model_.direction[firstOwn(model_.direction) + index];
    const double loss = static_cast<double>(trial_.sum(std::llround(own / kUnit))) * kUnit;
    expect(std::abs(loss - model_.loss()) < 1e-4, "the loss is {}, not {}", loss, model_.loss());
  }

  void runExpertsBackward(Numbers& matrices) {
    const Numbers incoming = backward_.receivedTokens.readNumbers();
    Numbers rows(incoming.size());
    Numbers weights(incoming.size());
    for (const Use& use : uses_) {
      for (size_t index = 0; index < kMatrix; ++index) {
        const size_t out = index / kHidden;
        const size_t in = use.row * kHidden + index % kHidden;
        const double slope = use.weight * incoming[use.row * kHidden + out] * (1 - use.result[out] * use.result[out]);
        rows[in] += slope * model_.matrices[globalId(use.expert) * kMatrix + index];
        matrices[use.expert * kMatrix + index] += slope * rows_[in];
      }
      for (size_t at = 0; at < kHidden; ++at) weights[use.place] += use.result[at] * incoming[use.row * kHidden + at];
    }
    backward_.results.writeNumbers([&](size_t index) { return rows[index]; });
    backward_.resultWeights.writeNumbers([&](size_t index) { return weights[index]; });
    if (shape_.weighted) backward_.combineInputs.topk_weights = backward_.receivedWeights.get();
  }

  const Trial& trial_;
  const Model& model_;
  Shape shape_;
  OwnedGroup group_;
  OwnedHandle handle_;
  Layer forward_;
  Layer backward_;
  Numbers rows_;
  std::vector<Use> uses_;
};

void expectSlopes(const Trial& trial, Model& model, const char* name, const Numbers& found, Numbers& parameters) {
  for (size_t index = 0; index < found.size(); ++index) {
    const double slope = model.slope(parameters[trial.rank.index() * found.size() + index]);
    expect(std::abs(found[index] - slope) < 1e-5, "gradient {} of the {} is {}, not {}", index, name, found[index],
           slope);
  }
}

void checkGradients(const Trial& trial, bool expertMajor, bool weighted) {
  Shape shape = kShape;
  shape.expertMajor = expertMajor;
  shape.weighted = weighted;
  Model model(trial.seed);
  const Gradients gradients = Step(trial, model, shape, kUsualSms).run();
  expectSlopes(trial, model, "tokens", gradients.tokens, model.tokens);
  expectSlopes(trial, model, "weights", gradients.weights, model.weights);
  expectSlopes(trial, model, "experts", gradients.matrices, model.matrices);
  for (const int sms : {kUsualSms, 1}) {
    expect(Step(trial, model, shape, sms).run() == gradients, "a run on {} SMs gave other bits", sms);
  }
}

}  // namespace

std::vector<Scenario> gradientScenarios() {
  return {
      {"the gradients of a flat layer", 4, [](const Trial& trial) { checkGradients(trial, false, false); },
       kFixedRanks},
      {"the gradients of an expert-major layer", 4, [](const Trial& trial) { checkGradients(trial, true, false); },
       kFixedRanks},
      {"the gradients of a layer whose combine weighs", 4,
       [](const Trial& trial) { checkGradients(trial, true, true); }, kFixedRanks},
  };
}

}  // namespace laneway
