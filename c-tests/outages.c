/* `ferrule fault` and `ferrule stats`, aimed at the process of the case or at its child. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/child.h"
#include "support/outside.h"
#include "support/work.h"

static void check_port(struct ibv_context *context, enum ibv_event_type event)
{
	CHECK_EQ(EXPECT_EVENT(context, event).element.port_num, PORT);
	CHECK_EQ(port_attr(context).state,
		 event == IBV_EVENT_PORT_ERR ? IBV_PORT_DOWN : IBV_PORT_ACTIVE);
	EXPECT_NO_EVENT(context);
}

static struct endpoint *patient_endpoint(enum ibv_qp_type type)
{
	struct options options = default_options(type);
	options.attr.timeout = 0;
	return endpoint_open(&options);
}

TEST(a_port_that_is_down_sends_nothing)
{
	struct pair pair = pair_of(IBV_QPT_UD);
	shell("ferrule fault port-down %d", getpid());
	check_port(pair.a->context, IBV_EVENT_PORT_ERR);
	check_port(pair.b->context, IBV_EVENT_PORT_ERR);
	shell("ferrule stats %d | grep -q 'port down'", getpid());
	post_recv(pair.b);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, 1, IBV_WC_SUCCESS);
	EXPECT_NOTHING(pair.b->recv_cq);

	shell("ferrule fault port-down %d --device ferrule0", getpid());
	shell("ferrule fault port-up %d", getpid());
	check_port(pair.a->context, IBV_EVENT_PORT_ACTIVE);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, 2, IBV_WC_SUCCESS);
	CHECK_EQ(EXPECT_OK(pair.b->recv_cq).byte_len, GRH_SIZE + 2);
}

static void receive_after_an_outage(int channel, int unused)
{
	(void)unused;
	struct endpoint *to = connect_over(channel, patient_endpoint(IBV_QPT_RC));
	post_recv(to);
	check_port(to->context, IBV_EVENT_PORT_ERR);
	hear_done(channel);
	EXPECT_NOTHING(to->recv_cq);
	tell_done(channel);
	check_port(to->context, IBV_EVENT_PORT_ACTIVE);
	CHECK_EQ(EXPECT_OK(to->recv_cq).byte_len, 5000);
	CHECK_PATTERN(to->buffer.data, 5000, 1);
	hear_done(channel);
}

TEST(and_receives_nothing_until_it_is_up)
{
	struct child child = child_start(receive_after_an_outage, 0);
	struct endpoint *from = connect_over(child.channel, patient_endpoint(IBV_QPT_RC));
	shell("ferrule fault port-down %d", child.pid);
	fill_pattern(from->buffer.data, 5000, 1);
	post_new(from, IBV_WR_SEND, 5000);
	tell_done(child.channel);
	hear_done(child.channel);
	EXPECT_NOTHING(from->send_cq);
	shell("ferrule stats %d | grep -Eq ' RC +RTS .* 1024 +1 +0$'", getpid());

	shell("ferrule fault port-up %d", child.pid);
	EXPECT_OK(from->send_cq);
	EXPECT_NO_EVENT(from->context);
	tell_done(child.channel);
	child_join(child);
}

TEST(a_queue_pair_fails)
{
	FOR_EACH(type, ALL_TYPES) {
		note("%s", type_name(*type));
		struct pair pair = pair_of(*type);
		uint32_t number = pair.a->qp->qp_num;
		post_recv(pair.a);
		shell("ferrule stats %d | grep -Eq '%#08x +%s +RTS .* 0 +1$'", getpid(), number,
		      type_name(*type));

		shell("ferrule fault qp %d %#x", getpid(), number);
		CHECK(EXPECT_EVENT(pair.a->context, IBV_EVENT_QP_FATAL).element.qp == pair.a->qp);
		EXPECT(pair.a->recv_cq, IBV_WC_WR_FLUSH_ERR);
		COMPLETE_NEW(pair.a, IBV_WR_SEND, 1, IBV_WC_WR_FLUSH_ERR);
		CHECK_STATE(pair.a, IBV_QPS_ERR);
		CHECK_STATE(pair.b, IBV_QPS_RTS);

		shell("ferrule fault qp %d %u 2>&1 | grep -q 'is in ERR'", getpid(), number);
		EXPECT_NO_EVENT(pair.a->context);
		pair_close(pair);
	}
}

TEST(a_queue_pair_with_work_in_flight_and_an_srq_fails)
{
	struct options options = default_options(IBV_QPT_RC);
	options.use_srq = true;
	struct pair pair = pair_open(&options);
	post_new(pair.a, IBV_WR_SEND, 1);
	shell("ferrule fault qp %d %u", getpid(), pair.a->qp->qp_num);
	EXPECT_EVENT(pair.a->context, IBV_EVENT_QP_FATAL);
	EXPECT_EVENT(pair.a->context, IBV_EVENT_QP_LAST_WQE_REACHED);
	EXPECT(pair.a->send_cq, IBV_WC_WR_FLUSH_ERR);
}

static void stop_for_a_while(int channel, int unused)
{
	(void)unused;
	struct ibv_context *context = device_open(0);
	raise(SIGSTOP);
	hear_done(channel);
	CHECK_EQ(port_attr(context).state, IBV_PORT_ACTIVE);
	EXPECT_NO_EVENT(context);
}

TEST(a_stopped_process_is_reported_and_left_alone)
{
	struct child child = child_start(stop_for_a_while, 0);
	CHECK_EQ(waitpid(child.pid, NULL, WUNTRACED), child.pid);
	device_open(0);
	shell("ferrule stats | grep -Ec '^process %d .*stopped$|^process %d .*[)]$' | grep -qx 2",
	      child.pid, getpid());
	shell("ferrule fault port-down %d 2>&1 | grep -q 'may be stopped'", child.pid);

	CHECK_OK(kill(child.pid, SIGCONT));
	shell("ferrule stats %d | grep -q 'port active'", child.pid);
	tell_done(child.channel);
	child_join(child);
}
