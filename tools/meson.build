foreach header : ['CLI/CLI.hpp', 'nlohmann/json.hpp']
  cpp.has_header(header, required: true)
endforeach

workload = declare_dependency(
  link_with: static_library(
    'workload',
    'workload/backend.cc', 'workload/device_tensor.cc', 'workload/elements.cc', 'workload/layer.cc',
    'workload/layer_checks.cc', 'workload/quantization.cc', 'workload/rank.cc', 'workload/reference.cc', 'workload/workload.cc',
    'launcher.cc',
    cpp_pch: precompiled,
    dependencies: common,
  ),
  dependencies: library,
)

laneway = executable(
  'laneway',
  'bench.cc', 'bench_report.cc', 'case.cc', 'demo.cc', 'main.cc', 'plan.cc', 'stopwatch.cc', 'traffic_model.cc',
  cpp_pch: precompiled,
  dependencies: workload,
  build_rpath: vendor_rpath,
)
