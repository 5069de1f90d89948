"""An SGLang plugin for decode. Each write of a pull waits just before the wire gets it.

The file `pull-delay` has the seconds, and may be changed meanwhile.
"""

import time
from pathlib import Path


def register():
    from sgl_disagg_ext.transfer.carrier import Carrier

    def wait(carrier, write):
        began = time.monotonic()
        while time.monotonic() < began + float(Path("pull-delay").read_text() or "inf"):
            time.sleep(0.005)

    Carrier._count_early_bytes = wait
