python.install_sources(
  'laneway/__init__.py', 'laneway/__main__.py', 'laneway/_calls.py', 'laneway/_communicator.py',
  'laneway/_library.py', 'laneway/_messages.py', 'laneway/_operators.py', 'laneway/py.typed', 'laneway/torch.py',
  subdir: 'laneway',
)
