"""The speeds that the backend must reach on a fast wire, whether modelled or real."""
