/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Faults from inside a test: what `ferrule fault` does, as calls that libferrule exports. Link with
 * it, or find them with dlsym(RTLD_DEFAULT, ...) in a program that runs under Ferrule.
 *
 * A fault is in force when its call returns 0. A call that fails returns a positive errno, sets
 * errno too, and says why in a line on stderr. Any thread may call them, but no signal handler.
 */
#ifndef FERRULE_FAULTS_H
#define FERRULE_FAULTS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ibv_qp;

/* In place of a QP's number: each QP, or the next that is created. */
#define FERRULE_ALL_QPS (-1)
#define FERRULE_NEXT_QP (-2)

/* In place of a request's status: its first packet is lost once, or its QP fails when it is due. */
#define FERRULE_LOSE_REQUEST (-1)
#define FERRULE_FAIL_QP (-2)

/* A partition lets TCP and all else pass. */
#define FERRULE_RDMA_ONLY 1u

/*
 * `target` is NULL for the devices that the calling process has open. Or it is a process id such as
 * "1234", a host such as "host1" or "10.0.0.2", or "all" for every host of the cluster.
 * `device` is a device's name, or NULL for all.
 */

int ferrule_fault_port_down(const char *target, const char *device);
int ferrule_fault_port_up(const char *target, const char *device);

/* The packets that it sends meet `faults`, such as "drop=5% delay=1ms", and no others. */
int ferrule_fault_packets(const char *target, const char *device, int64_t qp, const char *faults);

/* IBV_EVENT_QP_FATAL, and the QP's work is flushed. */
int ferrule_fault_qp(const char *target, const char *device, int64_t qp);

/* The QP's `nth` request from now, counted from 1, ends with `status`, an enum ibv_wc_status. */
int ferrule_fault_request(const char *target, const char *device, int64_t qp, uint64_t nth,
			  int status);

/* Undoes the above, but for the QPs that have failed. */
int ferrule_fault_clear(const char *target, const char *device);

/* The same for a QP of the calling process. */
int ferrule_qp_fault_packets(struct ibv_qp *qp, const char *faults);
int ferrule_qp_fault(struct ibv_qp *qp);
int ferrule_qp_fault_request(struct ibv_qp *qp, uint64_t nth, int status);

/* Each side is a host's name, rank or address, or several with commas between them. */
int ferrule_fault_partition(const char *a, const char *b, unsigned int flags);

/* With two NULLs, it heals every partition. */
int ferrule_fault_heal(const char *a, const char *b);

/* Kills all the processes of a host. */
int ferrule_fault_kill(const char *host);

#ifdef __cplusplus
}
#endif

#endif
