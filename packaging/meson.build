# What `meson install` adds to the libraries and the command.
install_subdir('../include', install_dir: get_option('includedir'), strip_directory: true)

# nccl_ep.h includes CUDA's and NCCL's headers. Those of the build come last, so that a program's own win.
header_folders = vendor_includes
if bundle
  header_folders = []
  foreach name, part : {
    'nccl': [nccl_dir, ['libnccl.so.2']],
    'cu13': [toolkit_dir, ['libnvrtc.so.13', 'libnvrtc-builtins.so.13.0']],
  }
    install_subdir(part[0] / 'include', install_dir: bundle_dir / name)
    foreach library : part[1]
      install_data(part[0] / 'lib' / library, install_dir: bundle_dir / name / 'lib')
    endforeach
    header_folders += 'laneway/nvidia' / name / 'include'
  endforeach
endif
vendor_flags = []
foreach folder : header_folders
  # pkgconf would not escape a blank in the prefix after -idirafter, which means the same.
  vendor_flags += '--include-directory-after=' + '${libdir}' / folder.replace(' ', '\\ ')
endforeach

import('pkgconfig').generate(
  name: 'Laneway',
  filebase: 'laneway',
  description: 'Dispatch and combine for mixture-of-experts layers, with the interface of libnccl_ep',
  version: meson.project_version(),
  libraries: ['-L${libdir}', '-lnccl_ep'],
  libraries_private: ['-lstdc++', '-lm', '-ldl', '-pthread'],
  extra_cflags: vendor_flags,
)

cmake = import('cmake')
cmake_dir = lib_dir / 'cmake/Laneway'
cmake.write_basic_package_version_file(name: 'Laneway', version: meson.project_version(), install_dir: cmake_dir)
configure_file(
  input: 'LanewayConfig.cmake.in',
  output: 'LanewayConfig.cmake',
  configuration: {
    'include_dir': fs.relative_to(get_option('includedir'), cmake_dir),
    'vendor_includes': ';'.join(header_folders),
  },
  install_dir: cmake_dir,
)
