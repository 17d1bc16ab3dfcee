/* Ultra Ethernet jobs, queue pair numbers and regions. */
#pragma once

#include "endpoint.h"

enum { TABLE_SIZE = 64 };

uint32_t relative_qpn(uint32_t pid_on_fep, uint32_t resource_index);
uint32_t absolute_qpn(uint32_t pid_on_fep, uint32_t resource_index);

/* A JobID and a table of TABLE_SIZE entries. */
struct ibv_job_attr job_attr(uint32_t id);
/* NULL and errno on failure. */
struct ibv_job *job_alloc(struct ibv_context *context, uint32_t id);

/* Allocates the job, or imports it if this process has already joined it on that device. */
struct ibv_job *job_join(struct ibv_context *context, uint32_t id, int gid_index);
void job_leave(struct ibv_job *job);

/* An RU endpoint on the first device, in the given job. */
struct endpoint *ru_open(uint32_t job_id, int64_t qpn);

/* A table entry, with its padding cleared so that memcmp can compare it. */
void table_entry(struct ibv_ah_attr_ex *entry, union ibv_gid gid, uint32_t qpn);

/* For ibv_reg_mr_ex: `length` bytes at `data`, with remote read and write. */
struct ibv_mr_init_attr region_attr(uint8_t *data, size_t length);
