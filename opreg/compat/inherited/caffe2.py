"""What `import caffe2` finds in a process that has not called `install`. It makes way for that."""

import importlib
import sys

from opreg.compat import install

if __name__ == "caffe2":
    del sys.modules[__name__]
    install()
    importlib.import_module(__name__)
