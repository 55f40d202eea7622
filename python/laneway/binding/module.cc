// laneway._binding: the C interface on PyTorch's tensors. _binding.pyi documents each function.
#include <cstring>

#include "python/laneway/binding/calls.h"
#include "python/laneway/binding/descriptors.h"

namespace laneway::python {
namespace {

OwnCommunicator& communicatorOf(const Arguments& arguments) { return arguments.capsuleAt<OwnCommunicator>(0); }

Object emulated(const Arguments& /*arguments*/) { return shared(isEmulated() ? Py_True : Py_False); }

Object checkLibraries(const Arguments& /*arguments*/) {
  succeed(unlocked(lanewayCheckLibraries));
  return none();
}

Object newCommunicator(const Arguments& arguments) {
  const Duration timeout(arguments.number<"timeout_ns", int64_t>());
  return capsuleOf(std::make_unique<OwnCommunicator>(arguments.number<"device", int>(), timeout));
}

Object makeId(const Arguments& arguments) {
  const OwnCommunicator& comm = communicatorOf(arguments);
  const ncclUniqueId id = unlocked([&] { return comm.makeId(); });
  return owned(PyBytes_FromStringAndSize(id.internal, sizeof(id)));
}

Object connect(const Arguments& arguments) {
  OwnCommunicator& comm = communicatorOf(arguments);
  ncclUniqueId id{};
  require(PyBytes_Size(arguments.at(1)) == sizeof(id), "the communicator's id must have {} bytes.", sizeof(id));
  std::memcpy(&id, PyBytes_AsString(arguments.at(1)), sizeof(id));
  const int ranks = arguments.number<"ranks", int>();
  const int rank = arguments.number<"rank", int>();
  unlocked([&] { comm.connect(id, ranks, rank); });
  return none();
}

Object disconnect(const Arguments& arguments) {
  OwnCommunicator& comm = communicatorOf(arguments);
  unlocked([&] { comm.close(); });
  return none();
}

Object newGroup(const Arguments& arguments) {
  ncclEpGroupConfig_t config = NCCL_EP_GROUP_CONFIG_INIT;
  config.algorithm = arguments.number<"low_latency">() != 0 ? NCCL_EP_ALGO_LOW_LATENCY : NCCL_EP_ALGO_HIGH_THROUGHPUT;
  config.num_experts = arguments.number<"experts">();
  config.num_topk = arguments.number<"topk">();
  config.max_dispatch_tokens_per_rank = arguments.number<"max_tokens">();
  config.max_token_bytes = arguments.number<"row_bytes">();
  config.max_recv_tokens_per_rank = arguments.number<"capacity">();
  if (config.max_recv_tokens_per_rank != 0) config.overflow_policy = NCCL_EP_OVERFLOW_DROP;
  config.max_num_sms = arguments.number<"sms">();
  config.timeout_ns = arguments.number<"timeout_ns", uint64_t>();
  if (arguments.number<"stage_whole_batch">() != 0) config.ht_flow = NCCL_EP_HT_FLOW_PULL_PUSH;
  config.enable_mask = arguments.number<"masks">();
  const lanewayGroupOptions_t options{.size = sizeof(options),
                                      .tables = arguments.number<"tables">(),
                                      .spare_slots = arguments.number<"spare_slots">(),
                                      .sum = arguments.number<"sum", lanewaySum_t>()};
  return capsuleOf(std::make_unique<OwnGroup>(communicatorOf(arguments), config, options, arguments.number<"slots">(),
                                              arguments.at(1)));
}

Object choosePlacement(const Arguments& arguments) {
  Descriptors tensors(arguments);
  const ncclEpTensor_t* tokens = tensors.dense<"tokens">();
  const ncclEpTensor_t* counted = tensors.dense<"counted">();
  const ncclEpTensor_t* table = tensors.dense<"table">();
  require(tokens != nullptr && counted != nullptr && table != nullptr, "a tensor is missing.");
  succeed(lanewayChoosePlacement(static_cast<const int64_t*>(tokens->data), static_cast<const int32_t*>(counted->data),
                                 tokens->sizes[0], arguments.number<"experts", int>(),
                                 static_cast<int>(table->sizes[0]), arguments.number<"spare_slots", int>(),
                                 arguments.number<"min_replicas", int>(), static_cast<int32_t*>(table->data)));
  return none();
}

Object close(const Arguments& arguments) {
  groupOf(arguments).close();
  return none();
}

Object newHandleKind(const Arguments& arguments) {
  const OwnGroup& group = groupOf(arguments);
  const unsigned packed = arguments.number<"packed">();
  auto kind = std::make_unique<HandleKind>(
      HandleKind{.layout = arguments.number<"flat">() != 0 ? NCCL_EP_LAYOUT_FLAT : NCCL_EP_LAYOUT_EXPERT_MAJOR,
                 .topk = arguments.number<"topk", int>(),
                 .config = NCCL_EP_HANDLE_CONFIG_INIT,
                 .options = {.size = sizeof(lanewayHandleOptions_t),
                             .max_tokens = arguments.number<"max_tokens">(),
                             .source_columns = group.isLowLatency() ? 0U : 1U,
                             .packed = packed},
                 .blocks = group.isLowLatency() && packed == 0 ? group.slots() : 0});
  kind->config.dispatch_output_per_expert_alignment = arguments.number<"alignment", size_t>();
  size_t bytes = 0;
  succeed(lanewayHandleMemSize(group.get(), kind->layout, &kind->config, &kind->options, &bytes, kind->topk));
  return owned(Py_BuildValue("(Nn)", capsuleOf(std::move(kind)).release(), static_cast<Py_ssize_t>(bytes)));
}

Object allocateBuffers(const Arguments& arguments) {
  groupOf(arguments).makeHandle(arguments.capsuleAt<HandleKind>(1), Descriptors(arguments).dense<"routing">());
  return none();
}

template <unsigned lanewayGroupInfo_t::* kField>
Object infoField(const Arguments& arguments) {
  lanewayGroupInfo_t info{};
  info.size = sizeof(info);
  succeed(lanewayGetGroupInfo(groupOf(arguments).get(), &info));
  return owned(PyLong_FromUnsignedLong(info.*kField));
}

Object watch(const Arguments& arguments) {
  lanewayWatch_t found{};
  succeed(lanewayGetWatch(groupOf(arguments).get(), &found));
  return owned(Py_BuildValue("(NK)", PyLong_FromVoidPtr(found.failed), found.deadline_ns));
}

Object sends(const Arguments& arguments) { return owned(PyLong_FromUnsignedLongLong(groupOf(arguments).sends())); }

Object complete(const Arguments& arguments) {
  groupOf(arguments).complete(streamOf(arguments), numberIn(arguments.at(2)));
  return none();
}

Object wait(const Arguments& arguments) {
  const OwnGroup& group = groupOf(arguments);
  CUstream stream = streamOf(arguments);
  unlocked([&] { group.wait(stream); });
  return none();
}

Object check(const Arguments& arguments) {
  lanewayGroupStatus_t status{};
  status.size = sizeof(status);
  succeed(lanewayGetGroupStatus(groupOf(arguments).get(), &status));
  requireUsage(status.failed == 0, "{}", status.message);
  return none();
}

// Queues `call(group, stream)` in the order of the group's calls.
template <class Call>
Object queue(const Arguments& arguments, Call call) {
  OwnGroup& group = groupOf(arguments);
  CUstream stream = streamOf(arguments);
  group.queue(stream, [&] { succeed(call(group.get(), stream)); });
  return none();
}

Object statistics(const Arguments& arguments) {
  Descriptors tensors(arguments);
  const lanewayStatistics_t wanted{.size = sizeof(wanted),
                                   .expert_tokens = tensors.dense<"expert_tokens">(),
                                   .dropped_rows = tensors.dense<"dropped_rows">(),
                                   .wait_ns = tensors.dense<"wait_ns">()};
  return queue(arguments,
               [&](ncclEpGroup_t group, CUstream stream) { return lanewayGetStatistics(group, &wanted, stream); });
}

int* maskIn(const Arguments& arguments) {
  Descriptors tensors(arguments);
  const ncclEpTensor_t* mask = tensors.dense<"active">();
  require(mask != nullptr && mask->datatype == ncclInt32 && std::cmp_equal(mask->sizes[0], groupOf(arguments).ranks()),
          "a mask needs an int32 for each rank.");
  return static_cast<int*>(mask->data);
}

Object queryMask(const Arguments& arguments) {
  int* mask = maskIn(arguments);
  return queue(arguments, [&](ncclEpGroup_t group, CUstream stream) { return ncclEpMaskQuery(group, mask, stream); });
}

Object updateMask(const Arguments& arguments) {
  const int* mask = maskIn(arguments);
  return queue(arguments, [&](ncclEpGroup_t group, CUstream stream) { return ncclEpMaskUpdate(group, mask, stream); });
}

Object cleanMask(const Arguments& arguments) {
  return queue(arguments, [](ncclEpGroup_t group, CUstream stream) {
    succeed(ncclEpMaskClean(group, stream));
    return ncclEpErrorClear(group);
  });
}

// What makes an exception of a message: the `explain` of a group among the arguments, or else laneway.Error.
Object explainerFor(const Arguments& arguments) {
  for (PyObject* argument : arguments.all()) {
    if (PyCapsule_IsValid(argument, typeid(OwnGroup).name()) != 0) return shared(groupOf(arguments).explain());
    if (PyCallable_Check(argument) != 0) return shared(argument);
  }
  return attribute<"Error">(owned(PyImport_ImportModule("laneway")).get());
}

void raiseCurrentError(const Arguments& arguments) {
  const Error error = currentError();
  const Object message = owned(PyUnicode_DecodeFSDefault(error.what()));
  const Object exception = owned(PyObject_CallFunctionObjArgs(explainerFor(arguments).get(), message.get(), nullptr));
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception.get())), exception.get());
}

template <Object (*kFunction)(const Arguments&)>
PyObject* enter(PyObject* /*module*/, PyObject* const* values, Py_ssize_t positional, PyObject* keywords) noexcept {
  const Arguments arguments(values, positional, keywords);
  try {
    try {
      return kFunction(arguments).release();
    } catch (...) {
      if (PyErr_Occurred() == nullptr) raiseCurrentError(arguments);
    }
  } catch (...) {
    if (PyErr_Occurred() == nullptr) PyErr_NoMemory();
  }
  return nullptr;
}

template <Object (*kFunction)(const Arguments&)>
PyMethodDef function(const char* name) noexcept {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(enter<kFunction>)),
          METH_FASTCALL | METH_KEYWORDS, nullptr};
}

}  // namespace
}  // namespace laneway::python

PyMODINIT_FUNC PyInit__binding() {  // NOLINT(bugprone-reserved-identifier,readability-identifier-naming): Python's name
  using namespace laneway::python;  // NOLINT(google-build-using-namespace): the entry point must be global
  static std::array functions{function<emulated>("emulated"),
                              function<checkLibraries>("check_libraries"),
                              function<newCommunicator>("new_communicator"),
                              function<makeId>("make_id"),
                              function<laneway::python::connect>("connect"),
                              function<disconnect>("disconnect"),
                              function<newGroup>("new_group"),
                              function<choosePlacement>("choose_placement"),
                              function<laneway::python::close>("close"),
                              function<newHandleKind>("new_handle_kind"),
                              function<allocateBuffers>("allocate_buffers"),
                              function<route>("route"),
                              function<dispatch>("dispatch"),
                              function<combine>("combine"),
                              function<combineWeightedBackward>("combine_weighted_backward"),
                              function<infoField<&lanewayGroupInfo_t::dispatch_sms>>("sms"),
                              function<infoField<&lanewayGroupInfo_t::team_size>>("team_size"),
                              function<watch>("watch"),
                              function<sends>("sends"),
                              function<complete>("complete"),
                              function<laneway::python::wait>("wait"),
                              function<laneway::python::check>("check"),
                              function<statistics>("statistics"),
                              function<queryMask>("query_mask"),
                              function<updateMask>("update_mask"),
                              function<cleanMask>("clean_mask"),
                              PyMethodDef{}};
  static PyModuleDef module{
      PyModuleDef_HEAD_INIT, "laneway._binding", nullptr, -1, functions.data(), nullptr, nullptr, nullptr, nullptr};
  Object made(PyModule_Create(&module));
  for (const auto& [name, number] : {std::pair<const char*, int>("FP8_BLOCK128", LANEWAY_QUANT_FP8_BLOCK128),
                                     {"FP8_BLOCK128_UE8M0", LANEWAY_QUANT_FP8_BLOCK128_UE8M0},
                                     {"MXFP8", LANEWAY_QUANT_MXFP8},
                                     {"NVFP4", LANEWAY_QUANT_NVFP4},
                                     {"SPLIT_FIRST", LANEWAY_SPLIT_FIRST},
                                     {"SPLIT_EVEN", LANEWAY_SPLIT_EVEN},
                                     {"SPLIT_BY_BATCH", LANEWAY_SPLIT_BY_BATCH},
                                     {"SUM_BY_RANK", LANEWAY_SUM_BY_RANK},
                                     {"SUM_INVARIANT", LANEWAY_SUM_INVARIANT}}) {
    if (made == nullptr || PyModule_AddIntConstant(made.get(), name, number) != 0) return nullptr;
  }
  // For annotations.
  for (const char* name : {"Communicator", "Group", "HandleKind"}) {
    if (PyModule_AddObjectRef(made.get(), name, reinterpret_cast<PyObject*>(&PyCapsule_Type)) != 0) return nullptr;
  }
  return made.release();
}
