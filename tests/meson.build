# NCCL may unload its plugins, and this one has a thread.
loopback_rma = shared_module(
  'loopback_rma',
  'loopback_rma.cc',
  dependencies: common,
  gnu_symbol_visibility: 'inlineshidden',
  link_args: '-Wl,-z,nodelete',
  link_with: nccl_ep_static,
  build_rpath: vendor_rpath,
)

faulty_library = shared_module('faulty_library', 'faulty_library.cc', dependencies: common, link_with: nccl_ep)

# Built here for the compiler's and the linter's warnings. tests/package builds and runs it as a user would.
static_library('example', '../examples/layer.cc', dependencies: common)

fs.copyfile('../scripts/plot_results.py')

configure_file(
  input: 'scenarios/device_header.h.in',
  output: 'device_header.h',
  configuration: {'device': fs.read('../include/laneway/device.cuh'), 'watch': fs.read('../include/laneway/watch.h')},
)

# A build with sanitizers runs only scenarios.
unit_tests = sanitizers != 'none' ? [] : files(
  'engine/choose_placement_test.cc', 'tools/balance_test.cc',
  'engine/plans_test.cc', 'engine/templates_test.cc', 'include/interface_test.cc', 'include/layout.c',
  'runtime/kernel_cache_test.cc', 'runtime/seating_test.cc', 'runtime/settings_test.cc', 'runtime/sm_budget_test.cc',
  'tools/baselines_test.cc', 'tools/command_test.cc', 'tools/launcher_test.cc', 'tools/plan_test.cc',
  'tools/doctor_test.cc', 'tools/plot_test.cc', 'tools/run_test.cc', 'tools/warm_test.cc',
  'tools/router_test.cc', 'tools/scale_model_test.cc', 'tools/survey_test.cc', 'tools/trace_test.cc',
)

# It holds Catch2's runner, which takes a minute to compile with sanitizers.
runner = static_library(
  'runner',
  'main.cc',
  cpp_args: '-fno-sanitize=all',
  dependencies: [common, catch2],
  override_options: ['optimization=0'],
)

laneway_tests = executable(
  'laneway_tests',
  'scenario_tests.cc',
  'harness/call_numbers.cc', 'harness/cluster.cc', 'harness/process.cc', 'harness/scenario.cc', 'harness/server.cc',
  'scenarios/arguments.cc', 'scenarios/backward.cc', 'scenarios/budgets.cc', 'scenarios/common.cc',
  'scenarios/creation.cc', 'scenarios/departures.cc', 'scenarios/failures.cc', 'scenarios/gradients.cc',
  'scenarios/handles.cc', 'scenarios/incidents.cc', 'scenarios/residency.cc', 'scenarios/set_up.cc',
  'scenarios/low_latency.cc', 'scenarios/masks.cc', 'scenarios/modes.cc', 'scenarios/properties.cc',
  'scenarios/capacities.cc', 'scenarios/clients.cc', 'scenarios/handle_options.cc', 'scenarios/invariance.cc',
  'scenarios/decoding.cc', 'scenarios/placement.cc', 'scenarios/small_batches.cc',
  'scenarios/recipes.cc', 'scenarios/rows.cc', 'scenarios/scales.cc',
  'scenarios/sequences.cc', 'scenarios/servers.cc', 'scenarios/signals.cc',
  'scenarios/statistics.cc', 'scenarios/strictness.cc', 'scenarios/teams.cc', 'scenarios/trainers.cc',
  'scenarios/windows.cc', 'scenarios/wrapper.cc',
  unit_tests,
  # Optimizing the tests would double their build time and save less.
  override_options: ['optimization=0'],
  cpp_pch: precompiled,
  dependencies: [workload, catch2],
  # The shared library comes first, so that the tests call it and take only the plans and runtime/ from the archive.
  link_with: [nccl_ep, nccl_ep_static],
  link_whole: runner,
  link_depends: emulator,
  build_rpath: vendor_rpath,
)
test('laneway', laneway_tests, depends: laneway, timeout: 0)
