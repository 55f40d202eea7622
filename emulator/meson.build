# Kernels are built with the sanitizers of the program that will run them. UBSan's checks take far longer to optimize
# than to run.
kernel_flags = [
  sanitizers.contains('undefined') ? '-Og' : '-O1',
  '-std=c++20', '-shared', '-fPIC', '-fvisibility=hidden', '-fno-exceptions', '-fno-strict-aliasing',
  '-ffp-contract=off', '-Wfatal-errors',
]
if sanitizers != 'none'
  kernel_flags += ['-g1', '-fsanitize=' + sanitizers, '-fno-sanitize-recover=all']
endif

emulator_sources = custom_target(
  'emulator_sources',
  input: ['lsa.cuh', 'gin.cuh'],
  output: 'emulator_sources.cc',
  depfile: 'emulator_sources.d',
  command: embed_command,
)

# The fibers of a kernel share these parts by taking turns, which ThreadSanitizer must not count as order or as races.
emulator_core = static_library(
  'emulator_core',
  'fiber.cc', 'grid.cc', 'machine.cc', 'network.cc', 'traffic.cc',
  cpp_args: sanitizers == 'thread' ? ['-fno-sanitize=thread'] : [],
  dependencies: common,
  gnu_symbol_visibility: 'hidden',
)

# No precompiled header: these files export the vendors' calls by being the first to include their headers.
emulator = shared_library(
  'laneway_emulator',
  'driver.cc', 'events.cc', 'graphs.cc', 'memory.cc', 'module.cc', 'nccl.cc', 'nic.cc', 'nvrtc.cc', 'stream.cc',
  'communicator.cc', 'green_contexts.cc', 'progress.cc', 'rendezvous.cc', emulator_sources,
  cpp_args: [
    '-DLANEWAY_HOST_COMPILER="@0@"'.format(cpp.cmd_array()[-1]),
    '-DLANEWAY_KERNEL_FLAGS="@0@"'.format(' '.join(kernel_flags)),
  ],
  dependencies: common,
  gnu_symbol_visibility: 'hidden',
  link_whole: [emulator_core, formatting],
  link_args: ['-Wl,--version-script=' + meson.current_source_dir() / 'exports.map', '-Wl,-Bsymbolic'],
  link_depends: 'exports.map',
  install: true,
  install_dir: lib_dir / 'laneway',
)

# See homeOf in tools/run.cc.
custom_target('lib', output: 'lib', command: [find_program('ln'), '-sfn', '..', '@OUTPUT@'], build_by_default: true)
if not wheel and fs.name(lib_dir) != 'lib'
  install_symlink('lib', install_dir: lib_dir / 'laneway', pointing_to: '..')
endif

# With this folder on LD_LIBRARY_PATH, any program finds the emulator in place of the real libraries.
foreach name : ['libcuda.so.1', 'libnccl.so.2', 'libnvrtc.so.13']
  custom_target(
    name,
    output: name,
    depends: emulator,
    command: [find_program('ln'), '-sf', 'liblaneway_emulator.so', '@OUTPUT@'],
    build_by_default: true,
  )
endforeach
