# A library of its own, since the emulator needs it too.
formatting = static_library('formatting', 'format.cc', dependencies: common, gnu_symbol_visibility: 'hidden', pic: true)
precompiled = meson.current_source_dir() / 'precompiled.h'

runtime_sources = files(
  'communicator.cc',
  'compiler.cc',
  'deadline.cc',
  'device.cc',
  'driver_api.cc',
  'kernel_cache.cc',
  'log.cc',
  'mailbox.cc',
  'nccl_api.cc',
  'roommates.cc',
  'seating.cc',
  'settings.cc',
  'shared_library.cc',
  'sm_budget.cc',
  'stream.cc',
  'topology.cc',
  'window.cc',
)
