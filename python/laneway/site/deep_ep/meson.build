foreach file : [
  '__init__.py', '_arguments.py', '_buffer.py', '_call.py', '_decoding.py', '_elastic.py', '_handle.py',
  '_high_throughput.py', '_low_latency.py', '_parent.py', '_transport.py', 'py.typed', 'utils.py',
]
  package_files += fs.copyfile(
    file, install: true, install_dir: package_dir / 'site/deep_ep', install_tag: 'python-runtime',
  )
endforeach
