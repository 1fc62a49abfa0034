"""The process and the machine: imports, memory, files, signals. Only `backend` and `private` import TensorFlow."""
