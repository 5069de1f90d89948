"""`SGL_DISAGG_REUSE`: prefill takes a prompt's beginning from decode's cache.

`lending.py` is decode's part and `pulling.py` is prefill's. Both wrap methods of the scheduler's
own objects, so with the setting off nothing is wrapped.
"""
