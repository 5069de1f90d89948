"""The wire that Mooncake provides, over TCP, RDMA, EFA or NVLink. Nothing else knows Mooncake."""
