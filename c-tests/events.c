/* Completion channels, solicited events, and the life of an event's object. */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/resource.h>

#include "support/work.h"

enum { ANY = 0, SOLICITED_ONLY = 1 };

static struct pair pair_with_channel(enum ibv_qp_type type)
{
	struct options options = default_options(type);
	options.use_channel = true;
	return pair_open(&options);
}

static void get_event(struct endpoint *endpoint)
{
	struct ibv_cq *cq;
	void *context;
	CHECK_OK(ibv_get_cq_event(endpoint->channel, &cq, &context));
	CHECK(cq == endpoint->recv_cq && context == endpoint);
}

static void expect_notification(struct endpoint *endpoint)
{
	CHECK(is_readable(endpoint->channel->fd, PATIENCE_MS));
	get_event(endpoint);
	ibv_ack_cq_events(endpoint->recv_cq, 1);
}

static bool is_silent(struct endpoint *endpoint)
{
	return !is_readable(endpoint->channel->fd, QUIET_MS);
}

TEST(one_notification_for_each_request)
{
	FOR_EACH(type, ALL_TYPES) {
		note("%s", type_name(*type));
		struct pair pair = pair_with_channel(*type);
		transfer(pair, IBV_WR_SEND, 8);
		CHECK(is_silent(pair.b));

		/* Nobody polls here, so the device has to make progress by itself. */
		CHECK_OK(ibv_req_notify_cq(pair.b->recv_cq, ANY));
		CHECK_OK(ibv_req_notify_cq(pair.b->recv_cq, ANY));
		post_recv(pair.b);
		post_new(pair.a, IBV_WR_SEND, 8);
		expect_notification(pair.b);
		struct ibv_wc wc;
		CHECK_EQ(ibv_poll_cq(pair.b->recv_cq, 1, &wc), 1);
		EXPECT_OK(pair.a->send_cq);

		transfer(pair, IBV_WR_SEND, 8);
		CHECK(is_silent(pair.b));
	}
}

TEST(solicited_only)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM };
	FOR_EACH(type, ROCE_TYPES) {
		struct pair pair = pair_with_channel(*type);
		FOR_EACH(opcode, opcodes) {
			if (!supports(*type, *opcode))
				continue;
			note("%s %s", type_name(*type), opcode_name(*opcode));
			size_t length = *type == IBV_QPT_UD ? 100 : 3000;
			CHECK_OK(ibv_req_notify_cq(pair.b->recv_cq, SOLICITED_ONLY));
			transfer(pair, *opcode, length);
			CHECK(is_silent(pair.b));
			transfer_with(pair, *opcode, length, IBV_SEND_SOLICITED);
			expect_notification(pair.b);
		}
	}
}

TEST(an_error_counts_as_solicited)
{
	struct endpoint *b = pair_with_channel(IBV_QPT_RC).b;
	post_recv(b);
	CHECK_OK(ibv_req_notify_cq(b->recv_cq, SOLICITED_ONLY));
	CHECK_OK(set_state(b->qp, IBV_QPS_ERR));
	expect_notification(b);
}

TEST(a_request_for_any_completion_is_not_narrowed)
{
	struct pair pair = pair_with_channel(IBV_QPT_RC);
	CHECK_OK(ibv_req_notify_cq(pair.b->recv_cq, ANY));
	CHECK_OK(ibv_req_notify_cq(pair.b->recv_cq, SOLICITED_ONLY));
	transfer(pair, IBV_WR_SEND, 8);
	expect_notification(pair.b);
}

/* Leaves a receive completion unpolled, after a poll that found none if `looked`. */
static void arrive_unpolled(struct pair pair, bool looked, unsigned int flags)
{
	if (looked)
		EXPECT_NOTHING(pair.b->recv_cq);
	struct request request = request_new(pair.a, IBV_WR_SEND, 8);
	request.flags |= flags;
	post_recv(pair.b);
	COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
}

TEST(a_completion_between_an_empty_poll_and_the_request_notifies)
{
	struct pair pair = pair_with_channel(IBV_QPT_RC);
	arrive_unpolled(pair, true, 0);
	CHECK_OK(ibv_req_notify_cq(pair.b->recv_cq, SOLICITED_ONLY));
	CHECK(is_silent(pair.b));
	CHECK_OK(ibv_req_notify_cq(pair.b->recv_cq, ANY));
	expect_notification(pair.b);
	/* Only once, for programs ask again before they poll. */
	CHECK_OK(ibv_req_notify_cq(pair.b->recv_cq, ANY));
	CHECK(is_silent(pair.b));

	pair = pair_with_channel(IBV_QPT_RC);
	arrive_unpolled(pair, true, IBV_SEND_SOLICITED);
	CHECK_OK(ibv_req_notify_cq(pair.b->recv_cq, SOLICITED_ONLY));
	expect_notification(pair.b);
}

TEST(other_earlier_completions_do_not_notify)
{
	struct pair pair = pair_with_channel(IBV_QPT_RC);
	arrive_unpolled(pair, false, 0);
	CHECK_OK(ibv_req_notify_cq(pair.b->recv_cq, ANY));
	CHECK(is_silent(pair.b));
}

TEST(non_blocking_descriptors)
{
	struct endpoint *b = pair_with_channel(IBV_QPT_RC).b;
	const int fds[] = { b->channel->fd, b->context->async_fd };
	FOR_EACH(fd, fds) {
		CHECK(fcntl(*fd, F_GETFD) & FD_CLOEXEC);
		CHECK_OK(fcntl(*fd, F_SETFL, O_NONBLOCK));
	}
	struct ibv_cq *cq;
	void *context;
	CHECK_EQ(ibv_get_cq_event(b->channel, &cq, &context), -1);
	CHECK_EQ(errno, EAGAIN);
	struct ibv_async_event event;
	CHECK_EQ(ibv_get_async_event(b->context, &event), -1);
	CHECK_EQ(errno, EAGAIN);
}

/* Makes a notification without any traffic. */
static void notify_by_flushing(struct endpoint *endpoint)
{
	CHECK_OK(set_state(endpoint->qp, IBV_QPS_ERR));
	CHECK_OK(ibv_req_notify_cq(endpoint->recv_cq, ANY));
	post_recv(endpoint);
	EXPECT(endpoint->recv_cq, IBV_WC_WR_FLUSH_ERR);
}

TEST(none_is_lost_while_nobody_reads)
{
	/* More than a socket's buffer holds. */
	enum { NOTIFICATIONS = 5000 };
	struct endpoint *b = pair_with_channel(IBV_QPT_RC).b;
	for (int i = 0; i < NOTIFICATIONS; i++)
		notify_by_flushing(b);
	for (int i = 0; i < NOTIFICATIONS; i++)
		expect_notification(b);
	CHECK(is_silent(b));
}

TEST(destruction_takes_back_unread_events)
{
	struct options options = default_options(IBV_QPT_RC);
	options.use_srq = true;
	struct endpoint *with_srq = pair_open(&options).b;
	CHECK_OK(set_state(with_srq->qp, IBV_QPS_ERR));
	CHECK(is_readable(with_srq->context->async_fd, PATIENCE_MS));
	CHECK_OK(ibv_destroy_qp(with_srq->qp));
	EXPECT_NO_EVENT(with_srq->context);

	struct endpoint *b = pair_with_channel(IBV_QPT_RC).b;
	notify_by_flushing(b);
	CHECK(is_readable(b->channel->fd, PATIENCE_MS));
	CHECK_OK(ibv_destroy_qp(b->qp));
	CHECK_OK(ibv_destroy_cq(b->recv_cq));
	CHECK(is_silent(b));
}

static atomic_bool acknowledged;

static void *acknowledge_late(void *cq)
{
	sleep_ms(QUIET_MS);
	acknowledged = true;
	ibv_ack_cq_events(cq, 1);
	return NULL;
}

TEST(destruction_waits_for_acknowledgements)
{
	struct endpoint *b = pair_with_channel(IBV_QPT_RC).b;
	notify_by_flushing(b);
	get_event(b);
	CHECK_OK(ibv_destroy_qp(b->qp));

	pthread_t thread;
	CHECK_OK(pthread_create(&thread, NULL, acknowledge_late, b->recv_cq));
	CHECK_OK(ibv_destroy_cq(b->recv_cq));
	CHECK(acknowledged);
	CHECK_OK(pthread_join(thread, NULL));
}

static int64_t cpu_time_ms(void)
{
	struct rusage usage;
	CHECK_OK(getrusage(RUSAGE_SELF, &usage));
	return (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1000 +
	       (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1000;
}

TEST(waiting_does_not_spin)
{
	struct pair pair = pair_with_channel(IBV_QPT_RC);
	transfer(pair, IBV_WR_SEND, 8);
	CHECK_OK(ibv_req_notify_cq(pair.b->recv_cq, ANY));
	int64_t before = cpu_time_ms();
	CHECK(!is_readable(pair.b->channel->fd, 300));
	CHECK(cpu_time_ms() - before < 30);
}

TEST(a_foreign_channel_with_the_number_of_a_destroyed_one)
{
	struct ibv_context *ours = device_open(0), *other = device_open(0);
	CHECK_OK(ibv_destroy_comp_channel(MUST(ibv_create_comp_channel(ours))));
	struct ibv_comp_channel *foreign = MUST(ibv_create_comp_channel(other));
	CHECK_REFUSED(ibv_create_cq(ours, 1, NULL, foreign, 0), EINVAL);
}
