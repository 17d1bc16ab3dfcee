/* Limits lowered to those of some NIC, and jobs that need privilege: reported, and enforced. */
#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/job.h"
#include "support/outside.h"
#include "support/work.h"

static struct endpoint *rc_open(void)
{
	struct options options = default_options(IBV_QPT_RC);
	return endpoint_open(&options);
}

TEST(inline_data_and_entries)
{
	use_setting("MAX_INLINE_DATA", "64");
	use_setting("MAX_SGE", "8");
	struct pair pair = pair_of(IBV_QPT_RC);
	CHECK_EQ(device_attr(pair.a->context).orig_attr.max_sge, 8);
	CHECK_BAD_QP(pair.a, cap.max_inline_data, 65, EINVAL);
	CHECK_BAD_QP(pair.a, cap.max_send_sge, 9, EINVAL);
	CHECK_BAD_QP(pair.a, cap.max_recv_sge, 9, EINVAL);
	transfer_with(pair, IBV_WR_SEND, 64, IBV_SEND_INLINE);
	struct request request = request_new(pair.a, IBV_WR_SEND, 65);
	request.flags |= IBV_SEND_INLINE;
	CHECK(try_post(pair.a, &request) != 0);
}

TEST(queue_pairs)
{
	use_setting("MAX_QP", "2");
	struct endpoint *first = rc_open(), *second = ru_open(1, ANY_QPN);
	CHECK_EQ(device_attr(first->context).orig_attr.max_qp, 2);
	CHECK_BAD_QP(first, qp_type, IBV_QPT_UC, ENOMEM);
	CHECK_BAD_QP(second, qp_type, IBV_QPT_RU, ENOMEM);
	endpoint_close(second);
	endpoint_sibling(first);
}

TEST(the_mtu)
{
	use_setting("MAX_MTU", "1024");
	struct endpoint *endpoint = rc_open();
	CHECK_EQ(port_attr(endpoint->context).max_mtu, IBV_MTU_1024);
	CHECK_EQ(port_attr(endpoint->context).active_mtu, IBV_MTU_1024);
	endpoint->peer = endpoint_address(endpoint);
	advance_to(endpoint, IBV_QPS_INIT);
	struct ibv_qp_attr attr = transition_attr(endpoint, IBV_QPS_RTR);
	attr.path_mtu = IBV_MTU_2048;
	CHECK_EQ(ibv_modify_qp(endpoint->qp, &attr, RC_RTR_MASK), EINVAL);

	struct pair pair = pair_of(IBV_QPT_UD);
	transfer(pair, IBV_WR_SEND, 1024);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, 1025, IBV_WC_LOC_LEN_ERR);
}

TEST(locked_memory)
{
	use_setting("MAX_LOCKED_MEMORY", "64K");
	struct ibv_pd *pd = MUST(ibv_alloc_pd(device_open(0)));
	uint8_t *memory = memory_new(128 * KIB);
	struct ibv_mr *mr = MUST(ibv_reg_mr(pd, memory, 48 * KIB, 0));
	CHECK_REFUSED(ibv_reg_mr(pd, memory, 20 * KIB, 0), ENOMEM);
	CHECK_OK(ibv_dereg_mr(mr));
	MUST(ibv_reg_mr(pd, memory, 64 * KIB, 0));
}

TEST(jobs_keys_and_tables)
{
	use_setting("MAX_JOB_IDS", "2");
	use_setting("MAX_JOB_KEYS", "1");
	use_setting("MAX_ADDR_ENTRIES", "64");
	struct ibv_context *context = device_open(0);
	struct ibv_device_attr_ex limits = device_attr(context);
	CHECK(limits.max_job_ids == 2 && limits.max_job_keys == 1 && limits.max_addr_entries == 64);

	struct ibv_job_attr attr = job_attr(1);
	attr.max_addr_entries = 65;
	CHECK_REFUSED(ibv_alloc_job(context, &attr, NULL), EINVAL);
	struct ibv_job *job = MUST(job_alloc(context, 1));
	MUST(job_alloc(context, 2));
	CHECK_REFUSED(job_alloc(context, 3), ENOSPC);

	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	MUST(ibv_create_jkey(pd, job));
	CHECK_REFUSED(ibv_create_jkey(pd, job), ENOSPC);
}

static void give_up_raw_access(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[2];
	CHECK_OK(syscall(SYS_capget, &header, sets));
	sets[0].effective &= ~(1u << CAP_NET_RAW);
	CHECK_OK(syscall(SYS_capset, &header, sets));
}

/* Starts with CAP_NET_RAW. */
TEST(only_an_administrator_changes_jobs)
{
	use_setting("PRIVILEGED_JOBS", "on");
	struct ibv_context *context = device_open(0);
	struct ibv_job *job = MUST(job_alloc(context, 1));
	struct ibv_ah_attr_ex entry;
	table_entry(&entry, device_gid(context, 0), relative_qpn(1, 1));
	CHECK_OK(ibv_insert_addr(job, &entry, 0));
	CHECK_OK(ibv_remove_addr(job, 0));
	CHECK_OK(ibv_insert_addr(job, &entry, 1));

	give_up_raw_access();
	CHECK_REFUSED(job_alloc(context, 2), EPERM);
	CHECK_EQ(ibv_insert_addr(job, &entry, 0), EPERM);
	CHECK_EQ(ibv_remove_addr(job, 1), EPERM);

	int fd;
	CHECK_OK(ibv_export_job(job, &fd));
	CHECK_OK(ibv_import_job(context, fd, &job));
	CHECK_OK(ibv_query_addr(job, 1, &entry));
	MUST(ibv_create_jkey(MUST(ibv_alloc_pd(context)), job));
}
