"""An SGLang plugin that plants a bug: each layer is offered before it has run."""

import time


def register():
    from sgl_disagg_ext.transfer.passes import ForwardPass

    layer_begins = ForwardPass.layer_begins

    def one_step_too_soon(running, layer):
        layer_begins(running, layer + 1)
        # A large model's layer takes this long by itself.
        time.sleep(0.1)

    ForwardPass.layer_begins = one_step_too_soon
