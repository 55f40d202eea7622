workload = declare_dependency(
  link_with: static_library(
    'workload',
    'workload/backend.cc', 'workload/device_tensor.cc', 'workload/elements.cc', 'workload/layer.cc',
    'workload/layer_checks.cc', 'workload/placement.cc', 'workload/quantization.cc', 'workload/rank.cc',
    'workload/reference.cc', 'workload/router.cc', 'workload/workload.cc',
    'trace/csv.cc', 'trace/json.cc', 'trace/npy.cc', 'trace/table.cc', 'trace/trace.cc', 'launcher.cc',
    cpp_args: [
      '-DLANEWAY_LIB_DIR="@0@"'.format(wheel ? '../lib' : fs.relative_to(lib_dir, bin_dir)),
      '-DLANEWAY_PACKAGE_DIR="@0@"'.format(wheel ? '..' : fs.relative_to(package_dir, bin_dir)),
    ],
    cpp_pch: precompiled,
    dependencies: [common, cpp.find_library('csv', static: true)],
  ),
  dependencies: common,
)

version_argument = '-DLANEWAY_VERSION="@0@"'.format(meson.project_version())

# Optimizing CLI11 would take a minute of the build, and save nothing.
commands = static_library(
  'commands',
  'bench/command.cc', 'case_options.cc', 'main.cc', 'run.cc', 'warm.cc',
  cpp_args: version_argument,
  cpp_pch: precompiled,
  dependencies: common,
  override_options: ['optimization=0'],
)

configure_file(
  input: 'baselines/kernel_sources.h.in',
  output: 'kernel_sources.h',
  configuration: {'kernels': fs.read('baselines/kernels.cu'), 'parameters': fs.read('baselines/parameters.h')},
)

laneway = executable(
  'laneway',
  'baselines/all_to_all.cc', 'baselines/loose_checks.cc', 'baselines/meeting_scope.cc', 'baselines/other_library.cc',
  'baselines/paced_copy.cc', 'baselines/permutation.cc', 'baselines/permuting.cc', 'baselines/row_kernels.cc',
  'bench/bench.cc', 'bench/decoding.cc', 'bench/first_flag.cc', 'bench/json.cc', 'bench/scale_model.cc',
  'bench/score.cc', 'bench/sizes.cc', 'bench/survey.cc', 'bench/tables.cc', 'bench/timing.cc',
  'balance.cc', 'case.cc', 'demo.cc', 'doctor.cc', 'plan.cc', 'time_model.cc', 'traffic_model.cc', 'message_model.cc',
  cpp_args: version_argument,
  # See baselines/meeting_scope.h.
  link_args: ['-Wl,--export-dynamic-symbol=ncclAllGather', '-Wl,--export-dynamic-symbol=ncclAllReduce'],
  cpp_pch: precompiled,
  dependencies: workload,
  # The shared library would take the calls that a library of --against makes to its own functions.
  link_with: nccl_ep_static,
  link_whole: commands,
  build_rpath: vendor_rpath,
  install: true,
  install_dir: bin_dir,
  install_rpath: install_rpaths['bin'],
)
