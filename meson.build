project(
  'laneway', 'c', 'cpp',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.1',
  default_options: ['cpp_std=c++20', 'c_std=c11', 'buildtype=debugoptimized', 'debug=false', 'warning_level=2'],
)

fs = import('fs')
cpp = meson.get_compiler('cpp')
sanitizers = get_option('b_sanitize')
add_project_arguments('-Wshadow', '-Wimplicit-fallthrough', language: 'cpp')

# Only headers are needed to build. The driver, NCCL and NVRTC are found when a program first uses them.
toolkit_dir = get_option('toolkit_dir')
nccl_dir = get_option('nccl_dir')
foreach option, file : {'toolkit_dir': 'include/cccl/cuda/atomic', 'nccl_dir': 'include/nccl_device/host.h'}
  if not fs.is_file(get_option(option) / file)
    error('@0@ is missing. Set -D@1@, or run ./dev build, which installs it.'.format(get_option(option) / file, option))
  endif
endforeach
# NCCL comes first, since a CUDA toolkit may hold an older one.
vendor_arguments = nccl_dir == '/usr' ? [] : ['-isystem', nccl_dir / 'include']
vendor_arguments += ['-isystem', toolkit_dir / 'include']
vendor_rpath = ':'.join(nccl_dir / 'lib', toolkit_dir / 'lib', toolkit_dir / 'lib64')

# fmt, spdlog and xxHash are compiled in, so that the libraries need none of them to load.
foreach header : ['fmt/format.h', 'spdlog/logger.h', 'xxhash.h']
  cpp.has_header(header, required: true)
endforeach
common = declare_dependency(
  compile_args: vendor_arguments + ['-DFMT_HEADER_ONLY', '-DSPDLOG_FMT_EXTERNAL'],
  include_directories: include_directories('.', 'include'),
  dependencies: [dependency('threads'), dependency('dl')],
)

embed_command = [
  find_program('scripts/embed_sources.py'), '--project', meson.project_source_root(),
  '--output', '@OUTPUT@', '--depfile', '@DEPFILE@', '@INPUT@',
]
embedded_sources = custom_target(
  'embedded_sources',
  input: [
    'jit_templates/ht/route.cu', 'jit_templates/ht/dispatch.cu', 'jit_templates/ht/combine.cu',
    'jit_templates/ll/dispatch.cu', 'jit_templates/ll/combine.cu', 'jit_templates/ll/masks.cu', 'jit_templates/drain.cu',
    'jit_templates/baselines/baselines.cu',
  ],
  output: 'embedded_sources.cc',
  depfile: 'embedded_sources.d',
  command: embed_command + ['--nccl', nccl_dir / 'include', '--cccl', toolkit_dir / 'include/cccl'],
)

subdir('runtime')
subdir('engine')

nccl_ep_static = static_library(
  'nccl_ep',
  runtime_sources, engine_sources, embedded_sources,
  cpp_args: '-DLANEWAY_CLIP_BY_DEFAULT=@0@'.format(get_option('clip')),
  cpp_pch: precompiled,
  dependencies: common,
  gnu_symbol_visibility: 'inlineshidden',
  link_whole: formatting,
  pic: true,
)
nccl_ep = shared_library(
  'nccl_ep',
  link_whole: nccl_ep_static,
  dependencies: common,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'engine/exports.map',
  link_depends: 'engine/exports.map',
  version: '0.3.1',
  soversion: '0',
  build_rpath: vendor_rpath,
)

if get_option('tools')
  subdir('emulator')
  subdir('tools')
endif
catch2 = dependency('catch2', required: get_option('tests').require(get_option('tools')))
if catch2.found()
  subdir('tests')
endif
