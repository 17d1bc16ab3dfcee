/* Jobs, numbers and limits across the processes of one device. No process opens the device before
 * it has started the others, so they share nothing by descent. */
#include <unistd.h>

#include "support/child.h"
#include "support/job.h"
#include "support/work.h"

enum { JOB = 77, LENGTH = 5000 };

/* Takes the job from the channel, enters itself at index `rank`, and answers one message. */
static void member(int channel, int rank)
{
	struct endpoint *self = ru_open(1000 + rank, absolute_qpn(rank, 0));
	CHECK_OK(ibv_import_job(self->context, hear_fd(channel), &self->job));
	self->job_key = MUST(ibv_create_jkey(self->pd, self->job));
	self->options.qpn = relative_qpn(rank, 1);
	self = endpoint_sibling(self);

	struct ibv_ah_attr_ex entry;
	table_entry(&entry, device_gid(self->context, 0), self->qp->qp_num);
	CHECK_OK(ibv_insert_addr(self->job, &entry, rank));
	post_recv_at(self, RECV_ID, LENGTH, LENGTH);
	tell_done(channel);
	hear_done(channel);

	/* The other member's entry was made after this process imported the table, or before. */
	struct request request = request_new(self, IBV_WR_SEND, LENGTH);
	request.addr_idx = !rank;
	fill_pattern(self->buffer.data, LENGTH, rank);
	COMPLETE(self, &request, IBV_WC_SUCCESS);
	EXPECT_OK(self->recv_cq);
	CHECK_PATTERN(self->buffer.data + LENGTH, LENGTH, !rank);
	tell_done(channel);

	hear_done(channel);
	COMPLETE(self, &request, IBV_WC_LOC_QP_OP_ERR);
}

TEST(one_live_table)
{
	struct child members[] = { child_start(member, 0), child_start(member, 1) };
	struct ibv_job *job = MUST(job_alloc(device_open(0), JOB));
	int fd;
	CHECK_OK(ibv_export_job(job, &fd));
	FOR_EACH(child, members) {
		tell_fd(child->channel, fd);
		hear_done(child->channel);
	}
	FOR_EACH(child, members)
		tell_done(child->channel);
	FOR_EACH(child, members)
		hear_done(child->channel);

	for (int rank = 0; rank < 2; rank++) {
		struct ibv_ah_attr_ex entry;
		CHECK_OK(ibv_query_addr(job, rank, &entry));
		CHECK_EQ(entry.remote_qpn, relative_qpn(rank, 1));
		CHECK_OK(ibv_remove_addr(job, rank));
	}
	FOR_EACH(child, members) {
		tell_done(child->channel);
		child_join(*child);
	}
}

static void exporter(int channel, int id)
{
	int fd;
	CHECK_OK(ibv_export_job(MUST(job_alloc(device_open(0), id)), &fd));
	tell_fd(channel, fd);
	hear_done(channel);
}

TEST(a_job_outlives_a_killed_exporter)
{
	struct child child = child_start(exporter, JOB);
	struct ibv_context *context = device_open(0);
	struct ibv_job *job, *late;
	int fd = hear_fd(child.channel);
	CHECK_OK(ibv_import_job(context, fd, &job));
	child_kill(child);

	CHECK_EQ(ibv_import_job(context, fd, &late), EIO);
	CHECK_OK(close(fd));
	CHECK_REFUSED(job_alloc(context, JOB), EEXIST);

	/* The importer can pass it on. */
	CHECK_OK(ibv_export_job(job, &fd));
	CHECK_OK(ibv_import_job(device_open(0), fd, &late));
	CHECK_OK(close(fd));
	CHECK_OK(ibv_dealloc_job(late));
	CHECK_OK(ibv_dealloc_job(job));
	MUST(job_alloc(context, JOB));
}

static void number_holder(int channel, int pid_on_fep)
{
	ru_open(JOB, relative_qpn(pid_on_fep, 1));
	tell_done(channel);
	hear_done(channel);
}

TEST(ids_and_numbers_are_taken_until_their_holder_dies)
{
	struct child child = child_start(number_holder, 5);
	hear_done(child.channel);
	struct endpoint *endpoint = ru_open(JOB + 1, ANY_QPN);
	endpoint->pd = MUST(ibv_alloc_pd(endpoint->context));
	endpoint->job_key = MUST(ibv_create_jkey(endpoint->pd, endpoint->job));
	endpoint->options.qpn = relative_qpn(5, 1);

	CHECK_REFUSED(job_alloc(endpoint->context, JOB), EEXIST);
	CHECK_BAD_QP(endpoint, source_qpn, relative_qpn(5, 1), EADDRINUSE);
	CHECK_BAD_QP(endpoint, source_qpn, absolute_qpn(5, 2), EADDRINUSE);

	child_kill(child);
	MUST(job_alloc(endpoint->context, JOB));
	CHECK_EQ(endpoint_sibling(endpoint)->qp->qp_num, relative_qpn(5, 1));
}

enum { JOBS_HELD = 100, KEYS_HELD = 301 };

static void quota_holder(int channel, int first_id)
{
	struct ibv_context *context = device_open(0);
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_job *job = NULL;
	for (int i = 0; i < JOBS_HELD; i++)
		job = MUST(job_alloc(context, first_id + i));
	for (int i = 0; i < KEYS_HELD; i++)
		MUST(ibv_create_jkey(pd, job));
	tell_done(channel);
	hear_done(channel);
}

static uint32_t take_all_jobs(struct ibv_context *context, uint32_t first_id)
{
	uint32_t count = 0;
	while (job_alloc(context, first_id + count))
		count++;
	CHECK_EQ(errno, ENOSPC);
	return count;
}

static uint32_t take_all_keys(struct ibv_pd *pd, struct ibv_job *job)
{
	uint32_t count = 0;
	while (ibv_create_jkey(pd, job))
		count++;
	CHECK_EQ(errno, ENOSPC);
	return count;
}

TEST(limits_span_processes_and_a_killed_one_gives_its_share_back)
{
	struct child child = child_start(quota_holder, 10000);
	hear_done(child.channel);
	struct ibv_context *context = device_open(0);
	struct ibv_device_attr_ex device = device_attr(context);
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_job *job = MUST(job_alloc(context, JOB));

	CHECK_EQ(1 + take_all_jobs(context, 20000), device.max_job_ids - JOBS_HELD);
	CHECK_EQ(take_all_keys(pd, job), device.max_job_keys - KEYS_HELD);
	child_kill(child);
	CHECK_EQ(take_all_jobs(context, 30000), JOBS_HELD);
	CHECK_EQ(take_all_keys(pd, job), KEYS_HELD);
}

static void receiver(int channel, int seed)
{
	hear_done(channel);
	struct endpoint *self = connect_over(channel, ru_open(1000 + seed, absolute_qpn(9, 9)));
	post_recv(self);
	EXPECT_OK(self->recv_cq);
	CHECK_PATTERN(self->buffer.data, LENGTH, seed);
	hear_done(channel);
}

TEST(a_peer_restarts_under_the_same_number)
{
	struct child lives[] = { child_start(receiver, 0), child_start(receiver, 1),
				 child_start(receiver, 2) };
	struct endpoint *self = ru_open(JOB, ANY_QPN);
	FOR_EACH(life, lives) {
		note("life %td", life - lives);
		tell_done(life->channel);
		connect_over(life->channel, self);
		fill_pattern(self->buffer.data, LENGTH, life - lives);
		COMPLETE_NEW(self, IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
		tell_done(life->channel);
		child_join(*life);
	}
}
