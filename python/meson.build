python.install_sources(
  'laneway/__init__.py', 'laneway/__main__.py', 'laneway/_calls.py', 'laneway/_library.py', 'laneway/_operators.py',
  'laneway/py.typed', 'laneway/torch.py',
  subdir: 'laneway',
)
