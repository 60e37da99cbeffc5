"""What differs between operating systems. The two modules define the same names, and `posix.py` explains them."""

import sys

if sys.platform == "win32":
    from alexnet_cupy.system.windows import *  # noqa: F403
else:
    from alexnet_cupy.system.posix import *  # noqa: F403
