#include "job.h"

#include <string.h>
#include <unistd.h>

uint32_t relative_qpn(uint32_t pid_on_fep, uint32_t resource_index)
{
	return pid_on_fep << IBV_QPN_UET_PID_ON_FEP_SHIFT | resource_index << IBV_QPN_UET_RI_SHIFT;
}

uint32_t absolute_qpn(uint32_t pid_on_fep, uint32_t resource_index)
{
	return IBV_QPN_UET_ABSOLUTE_ADDR_BIT | relative_qpn(pid_on_fep, resource_index);
}

struct ibv_job_attr job_attr(uint32_t id)
{
	return (struct ibv_job_attr){
		.comp_mask = IBV_JOB_ATTR_ID | IBV_JOB_ATTR_MAX_ADDR_ENTRIES,
		.id = id,
		.max_addr_entries = TABLE_SIZE,
	};
}

struct ibv_job *job_alloc(struct ibv_context *context, uint32_t id)
{
	struct ibv_job_attr attr = job_attr(id);
	return ibv_alloc_job(context, &attr, NULL);
}

static struct membership {
	struct ibv_job *job;
	uint32_t id;
} memberships[64];

static struct ibv_job *import_or_alloc(struct ibv_context *context, uint32_t id, int gid_index)
{
	FOR_EACH(known, memberships) {
		if (known->job && known->id == id &&
		    known->job->context->device == context->device) {
			int fd;
			struct ibv_job *job;
			CHECK_OK(ibv_export_job(known->job, &fd));
			CHECK_OK(ibv_import_job(context, fd, &job));
			CHECK_OK(close(fd));
			return job;
		}
	}
	struct ibv_job_attr attr = job_attr(id);
	attr.comp_mask |= IBV_JOB_ATTR_SGID_INDEX;
	attr.sgid_index = gid_index;
	return MUST(ibv_alloc_job(context, &attr, NULL));
}

struct ibv_job *job_join(struct ibv_context *context, uint32_t id, int gid_index)
{
	FOR_EACH(vacant, memberships) {
		if (!vacant->job) {
			*vacant = (struct membership){ import_or_alloc(context, id, gid_index),
						       id };
			return vacant->job;
		}
	}
	FAIL("more than %zu memberships", COUNT(memberships));
}

void job_leave(struct ibv_job *job)
{
	FOR_EACH(known, memberships)
		if (known->job == job)
			known->job = NULL;
	CHECK_OK(ibv_dealloc_job(job));
}

struct endpoint *ru_open(uint32_t job_id, int64_t qpn)
{
	struct options options = default_options(IBV_QPT_RU);
	options.job_id = job_id;
	options.qpn = qpn;
	return endpoint_open(&options);
}

void table_entry(struct ibv_ah_attr_ex *entry, union ibv_gid gid, uint32_t qpn)
{
	memset(entry, 0, sizeof(*entry));
	entry->ah_attr.is_global = 1;
	entry->ah_attr.port_num = PORT;
	entry->ah_attr.grh.dgid = gid;
	entry->ah_attr.grh.hop_limit = 1;
	entry->remote_qpn = qpn;
}

struct ibv_mr_init_attr region_attr(uint8_t *data, size_t length)
{
	return (struct ibv_mr_init_attr){
		.comp_mask = IBV_REG_MR_MASK_ADDR,
		.addr = data,
		.length = length,
		.access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
	};
}
