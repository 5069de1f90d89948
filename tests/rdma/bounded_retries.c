/* A real adapter stops after the seven retries that Mooncake asks for. Soft-RoCE takes seven to mean
 * "never stop". Preloaded, this asks for five, half a second apart, so that a write can fail and
 * its retransmissions do not starve the emulated processors. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>

enum { RETRIES = 5, HALF_A_SECOND = 17 };

typedef int (*modify_function)(struct ibv_qp *, struct ibv_qp_attr *, int);

int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *wanted, int fields)
{
    void *verbs = dlopen("libibverbs.so.1", RTLD_NOW);
    modify_function modify = (modify_function)dlvsym(verbs, "ibv_modify_qp", "IBVERBS_1.1");
    struct ibv_qp_attr bounded = *wanted;

    /* Each is read only if `fields` names it. */
    bounded.retry_cnt = RETRIES;
    bounded.timeout = HALF_A_SECOND;
    return modify(pair, &bounded, fields);
}
