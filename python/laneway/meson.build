# The Python package. The build's copy works where it lies, and so does an installation's.
modules = [
  '__init__.py', '__main__.py', '_binding.pyi', '_checks.py', '_communicator.py', '_connection.py', '_exchange.py',
  '_experts.py', '_formats.py', '_gemm.py', '_gradients.py', '_library.py', '_messages.py', '_operator.py',
  '_operators.py', '_placement.py', '_received.py', '_signals.py', '_streams.py', '_swiglu.py', '_tables.py',
  '_tensors.py', 'experts.py', 'host_time.py', 'py.typed', 'torch.py', 'triton.py',
]
package_files = []
foreach file : modules
  package_files += fs.copyfile(file, install: true, install_dir: package_dir, install_tag: 'python-runtime')
endforeach
subdir('site/deep_ep')

# It has its own copy of the library, which no other libnccl_ep.so in the process can displace.
package_files += python.extension_module(
  '_binding',
  'binding/calls.cc', 'binding/communicator.cc', 'binding/descriptors.cc', 'binding/group.cc', 'binding/module.cc',
  dependencies: [common, python_headers],
  limited_api: '3.10',
  link_with: nccl_ep_static,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'binding/exports.map',
  link_depends: 'binding/exports.map',
  build_rpath: vendor_rpath,
  install: true,
  install_dir: package_dir,
  install_rpath: install_rpaths['package'],
)

# A wheel has the library and the command inside the package. Elsewhere they are links.
if not wheel
  foreach folder, built : {'lib': '../../../libnccl_ep.so.0', 'bin': '../../../tools/laneway'}
    package_files += custom_target(
      'package_' + folder,
      output: folder,
      command: ['sh', '-c', 'mkdir -p "$0" && ln -sf "$1" "$0"', '@OUTPUT@', built],
      build_by_default: true,
    )
    installed = fs.relative_to((folder == 'lib' ? lib_dir : bin_dir) / fs.name(built), package_dir / folder)
    install_symlink(fs.name(built), install_dir: package_dir / folder, pointing_to: installed)
  endforeach
endif
alias_target('package', package_files, nccl_ep)
