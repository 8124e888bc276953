"""The start of a batch job's process, which is as short as that of a command."""

import gc

from quantcli.batch import child
from quantcli.cli.startup import import_onnx_ir

if __name__ == "__main__":
    gc.disable()  # importing makes no garbage
    import_onnx_ir()
    gc.enable()
    child.main()
    gc.freeze()  # or the interpreter would search everything once more as it exits
