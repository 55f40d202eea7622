project(
  'laneway', 'c', 'cpp',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.3',
  default_options: [
    'cpp_std=c++20', 'c_std=c11', 'buildtype=debugoptimized', 'debug=false', 'warning_level=2',
    'libdir=lib', 'pkgconfig.relocatable=true',
  ],
)

fs = import('fs')
cpp = meson.get_compiler('cpp')
sanitizers = get_option('b_sanitize')
add_project_arguments('-Wshadow', '-Wimplicit-fallthrough', language: 'cpp')

# Only headers are needed to build. The driver, NCCL and NVRTC are found when a program first uses them.
python = import('python').find_installation(pure: false)
find_headers = [python, files('scripts/find_headers.py')]
folders = {}
foreach option : ['toolkit_dir', 'nccl_dir', 'older_nccl_dir']
  search = run_command(find_headers, option, get_option(option), meson.project_build_root(), check: false)
  if search.returncode() != 0
    error(search.stderr())
  endif
  folders += {option: search.stdout().strip()}
endforeach
toolkit_dir = folders['toolkit_dir']
nccl_dir = folders['nccl_dir']
# NCCL comes first, since a CUDA toolkit may hold an older one.
vendor_includes = (nccl_dir == '/usr' ? [] : [nccl_dir / 'include']) + [toolkit_dir / 'include']
vendor_arguments = []
foreach folder : vendor_includes
  vendor_arguments += ['-isystem', folder]
endforeach
vendor_rpath = ':'.join((nccl_dir == '/usr' ? [] : [nccl_dir / 'lib']) + [toolkit_dir / 'lib', toolkit_dir / 'lib64'])

# A wheel has the same bin/ and lib/ inside its package, beside NVIDIA's packages.
wheel = get_option('wheel')
bin_dir = wheel ? python.get_install_dir() / 'laneway/bin' : get_option('bindir')
lib_dir = wheel ? python.get_install_dir() / 'laneway/lib' : get_option('libdir')
package_dir = wheel ? python.get_install_dir() / 'laneway' : lib_dir / 'laneway/python/laneway'
# A bundle has them in the layout of those packages too.
bundle = get_option('bundle')
bundle_dir = lib_dir / 'laneway/nvidia'
install_rpaths = {}
foreach name, places : {'lib': [lib_dir, '../..'], 'bin': [bin_dir, '../..'], 'package': [package_dir, '..']}
  nvidia = '$ORIGIN' / (wheel ? places[1] / 'nvidia' : fs.relative_to(bundle_dir, places[0]))
  beside = '@0@/nccl/lib:@0@/cu13/lib:@0@/cuda_nvrtc/lib'.format(nvidia)
  install_rpaths += {name: wheel or bundle ? beside : vendor_rpath}
endforeach

# These are compiled in, so that the libraries need none of them to load.
needed_headers = {'fmt/format.h': 'libfmt-dev', 'spdlog/logger.h': 'libspdlog-dev', 'xxhash.h': 'libxxhash-dev'}
if get_option('tools')
  needed_headers += {'CLI/CLI.hpp': 'libcli11-dev', 'nlohmann/json.hpp': 'nlohmann-json3-dev', 'csv.h': 'libcsv-dev'}
endif
missing_packages = []
foreach header, package : needed_headers
  missing_packages += cpp.has_header(header) ? [] : [package]
endforeach
if missing_packages.length() != 0
  error('Headers are missing. Install what Debian calls ' + ' '.join(missing_packages))
endif
common = declare_dependency(
  # spdlog's namespace has no version, so a program that links the archive could mix its own spdlog with this one.
  compile_args: vendor_arguments + ['-DFMT_HEADER_ONLY', '-DSPDLOG_FMT_EXTERNAL', '-Dspdlog=laneway_spdlog'],
  include_directories: include_directories('.', 'include'),
  dependencies: [dependency('threads'), dependency('dl')],
)

# The numbers of runtime/embedded_sources.h, for each release.
nccl_arguments = []
foreach folder : [nccl_dir] + (folders['older_nccl_dir'] == '' ? [] : folders['older_nccl_dir'].split('\n'))
  numbers = []
  foreach expression : [
    'NCCL_VERSION_CODE', 'sizeof(ncclCommProperties_t)', 'sizeof(ncclDevCommRequirements_t)',
    '__builtin_offsetof(ncclDevComm, ginContextCount)',
  ]
    numbers += cpp.compute_int(
      expression,
      args: ['-I' + folder / 'include', '-I' + toolkit_dir / 'include', '-I' + meson.project_source_root()],
      prefix: '#include "runtime/nccl_device_host.h"\n#include <nccl_device/impl/comm__types.h>',
    ).to_string()
  endforeach
  assert(
    '-1' not in numbers,
    'The headers in @0@ do not compile, or are older than NCCL 2.30.4; the log says why. Set -Dnccl_dir.'.format(folder),
  )
  assert(
    numbers[0].to_int() >= 23004 and numbers[0].to_int() <= 23207,
    'The kernels compile with the headers of NCCL 2.30.4 to 2.32.7, but those in @0@ are others. '.format(folder) +
    'Set -Dnccl_dir. The library still runs on a newer NCCL.',
  )
  nccl_arguments += ['--nccl', folder / 'include', ', '.join(numbers)]
endforeach

embed_command = [
  python, files('scripts/embed_sources.py'), '--project', meson.project_source_root(),
  '--output', '@OUTPUT@', '--depfile', '@DEPFILE@', '@INPUT@',
]
embedded_sources = custom_target(
  'embedded_sources',
  input: [
    'jit_templates/ht/route.cu', 'jit_templates/ht/dispatch.cu', 'jit_templates/ht/combine.cu',
    'jit_templates/ll/dispatch.cu', 'jit_templates/ll/combine.cu', 'jit_templates/ll/masks.cu',
    'jit_templates/group/leave.cu',
  ],
  output: 'embedded_sources.cc',
  depfile: 'embedded_sources.d',
  command: embed_command + nccl_arguments + ['--cccl', toolkit_dir / 'include/cccl'],
)

host_digest = custom_target(
  'host_digest',
  output: 'host_digest.cc',
  depfile: 'host_digest.d',
  command: [
    python, files('scripts/digest_sources.py'), '--project', meson.project_source_root(),
    '--output', '@OUTPUT@', '--depfile', '@DEPFILE@', 'engine', 'runtime',
  ],
)

subdir('runtime')
subdir('engine')

nccl_ep_static = static_library(
  'nccl_ep',
  runtime_sources, engine_sources, embedded_sources, host_digest,
  cpp_args: '-DLANEWAY_CLIP_BY_DEFAULT=@0@'.format(get_option('clip')),
  cpp_pch: precompiled,
  dependencies: common,
  gnu_symbol_visibility: 'inlineshidden',
  link_whole: formatting,
  pic: true,
  install: not wheel,
)
nccl_ep = shared_library(
  'nccl_ep',
  link_whole: nccl_ep_static,
  dependencies: common,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'engine/api/exports.map',
  link_depends: 'engine/api/exports.map',
  # A wheel holds no links, so there the file has the soname.
  kwargs: wheel ? {} : {'version': '0.3.1'},
  soversion: '0',
  build_rpath: vendor_rpath,
  install: true,
  install_dir: lib_dir,
  install_rpath: install_rpaths['lib'],
)
if not wheel
  subdir('packaging')
endif
python_headers = python.dependency(required: get_option('python').enable_if(wheel), include_type: 'system')
if python_headers.found()
  subdir('python/laneway')
endif

if get_option('tools')
  subdir('emulator')
  subdir('tools')
  subdir('examples/moe_server')
endif
catch2 = dependency('catch2', required: get_option('tests').require(get_option('tools')))
if catch2.found()
  subdir('tests')
endif
