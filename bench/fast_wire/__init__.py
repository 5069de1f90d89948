"""The shipped threads and SGLang's built-in sender, over a model of a fast wire and of CUDA."""
