"""The wire on which prefill maps decode's pools, and one kernel copies straight into them."""
