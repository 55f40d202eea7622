# `./dev moe-server` builds one of the two. Both use only Laneway's public headers and its shared library.
headers = declare_dependency(compile_args: vendor_arguments, include_directories: '../../include')
microhttpd = dependency('libmicrohttpd', required: false, disabler: true)
server = declare_dependency(
  link_whole: [
    static_library(
      'moe_server', 'cluster.cc', 'http.cc', 'rank.cc', 'routes.cc',
      dependencies: [headers, microhttpd], build_by_default: false,
    ),
    # Optimizing CLI11 takes long, and saves nothing.
    static_library(
      'moe_main', 'main.cc',
      dependencies: [headers, microhttpd], override_options: ['optimization=0'], build_by_default: false,
    ),
  ],
  link_with: nccl_ep,
  dependencies: [headers, microhttpd, dependency('threads')],
)

executable(
  'moe_server', 'arithmetic_gpu.cc',
  dependencies: server,
  link_args: [
    '-L' + nccl_dir / 'lib', '-L' + toolkit_dir / 'lib', '-L' + toolkit_dir / 'lib64',
    '-l:libcuda.so.1', '-l:libnccl.so.2', '-l:libnvrtc.so.13', '-l:libcublas.so.13',
  ],
  build_rpath: vendor_rpath,
  build_by_default: false,
)
executable(
  'moe_server_emulated', 'arithmetic_cpu.cc',
  dependencies: server,
  link_with: emulator,
  override_options: ['optimization=3'],
  build_by_default: false,
)
