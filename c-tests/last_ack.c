/* A responder that is gone as soon as it has seen a message. A NIC has acknowledged the message by
 * then, so its request must succeed. */
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/stress.h"

enum { LENGTH = 16, WARM_UP = 40, PROBE_ID = 1 };

/* A responder's rank is a combination of these. */
enum { RU = 1, WRITES = 2, KILLED = 4, SLEEPS = 8, RESPONDERS = 16 };

static struct endpoint *connect_as(int channel, int rank, int variant)
{
	note("%s, %s, %s, %s", variant & RU ? "RU" : "RC", variant & WRITES ? "write" : "send",
	     variant & KILLED ? "SIGKILL" : "exit_group", variant & SLEEPS ? "events" : "polling");
	struct options options = ranked_options(variant & RU ? IBV_QPT_RU : IBV_QPT_RC, rank);
	options.use_channel = true;
	struct endpoint *self = connect_over(channel, endpoint_open(&options));
	for (int round = 0; round <= WARM_UP; round++)
		post_recv_at(self, RECV_ID, 0, LENGTH);
	return self;
}

static void post_message(struct endpoint *from, int variant, int round, unsigned int flags)
{
	struct request request = request_new(
		from, variant & WRITES ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_SEND, LENGTH);
	size_t offset = (1 + round) * LENGTH;
	fill_pattern(from->buffer.data + offset, LENGTH, round);
	request.sge[0].addr += offset;
	request.flags = flags;
	post(from, &request);
}

static void take_message(struct endpoint *to, int round)
{
	CHECK_EQ(EXPECT_OK(to->recv_cq).byte_len, LENGTH);
	CHECK_PATTERN(to->buffer.data, LENGTH, round);
}

static void arm(struct endpoint *self)
{
	CHECK_EQ(ibv_poll_cq(self->recv_cq, 1, &(struct ibv_wc){ 0 }), 0);
	CHECK_OK(ibv_req_notify_cq(self->recv_cq, 0));
}

/* Nobody polls meanwhile, so the progress thread makes the completion. */
static void await_event(struct endpoint *self)
{
	struct ibv_cq *cq;
	void *context;
	CHECK_OK(ibv_get_cq_event(self->channel, &cq, &context));
	ibv_ack_cq_events(cq, 1);
}

/* It answers at once many times first, which might tempt a device to hold an ACK for the answer. */
static void respond_and_leave(int channel, int variant)
{
	struct endpoint *self = connect_as(channel, variant, variant);
	for (int round = 0; round <= WARM_UP; round++) {
		if (variant & SLEEPS)
			arm(self);
		if (round == 0)
			tell_done(channel);
		else
			post_message(self, variant, round - 1, 0);
		if (variant & SLEEPS)
			await_event(self);
		take_message(self, round);
	}
	/* Neither gives the library a chance to run. Go programs exit in the second way. */
	if (variant & KILLED)
		syscall(SYS_kill, getpid(), SIGKILL);
	syscall(SYS_exit_group, 0);
}

/* Gives the requesters, each with its last message posted and its responder gone. */
static void outlive_responders(struct endpoint *requesters[RESPONDERS], unsigned int last_flags)
{
	struct child responders[RESPONDERS];
	for (int variant = 0; variant < RESPONDERS; variant++)
		responders[variant] = child_start(respond_and_leave, variant);
	for (int variant = 0; variant < RESPONDERS; variant++) {
		struct child responder = responders[variant];
		struct endpoint *self = connect_as(responder.channel, RESPONDERS + variant,
						   variant);
		hear_done(responder.channel);
		for (int round = 0; round < WARM_UP; round++) {
			post_message(self, variant, round, IBV_SEND_SIGNALED);
			EXPECT_OK(self->send_cq);
			take_message(self, round);
		}
		post_message(self, variant, WARM_UP, last_flags);
		(variant & KILLED ? child_join_killed : child_join)(responder);
		requesters[variant] = self;
	}
}

TEST(a_signaled_request_succeeds)
{
	struct endpoint *requesters[RESPONDERS];
	outlive_responders(requesters, IBV_SEND_SIGNALED);
	FOR_EACH(requester, requesters) {
		note("variant %td", requester - requesters);
		EXPECT_OK((*requester)->send_cq);
	}
}

/* A later request must fail, and an error of the earlier one would come no later than that. */
TEST(an_unsignaled_request_gives_no_error)
{
	struct endpoint *requesters[RESPONDERS];
	outlive_responders(requesters, 0);
	FOR_EACH(requester, requesters) {
		struct request probe = request_new(*requester, IBV_WR_SEND, LENGTH);
		probe.wr_id = PROBE_ID;
		post(*requester, &probe);
	}
	FOR_EACH(requester, requesters) {
		note("variant %td", requester - requesters);
		struct ibv_wc wc = next_completion_sleeping((*requester)->send_cq);
		CHECK_EQ(wc.wr_id, PROBE_ID);
		CHECK(wc.status != IBV_WC_SUCCESS);
		EXPECT_NOTHING((*requester)->send_cq);
	}
}
