/* Faults that come and go in a program that started without any: the calls of ferrule/faults.h, and
 * the command. */
#include <dlfcn.h>
#include <ferrule/faults.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "support/outside.h"
#include "support/stress.h"

static const char *pid_text(pid_t pid)
{
	char *text;
	CHECK(asprintf(&text, "%d", pid) > 0);
	return text;
}

static bool is_reliable(enum ibv_qp_type type)
{
	return type == IBV_QPT_RC || type == IBV_QPT_RU;
}

/* By now its messages take the shortest way that the link has. */
static struct pair warm_pair(enum ibv_qp_type type)
{
	note("%s", type_name(type));
	struct pair pair = pair_of(type);
	for (int i = 0; i < 20; i++)
		transfer(pair, IBV_WR_SEND, 8);
	return pair;
}

/* Sends that have their number as their wr_id and their length. */
static void post_sends(struct pair pair, int count)
{
	for (int number = 1; number <= count; number++) {
		struct request request = request_new(pair.a, IBV_WR_SEND, number);
		request.wr_id = number;
		post_recv(pair.b);
		post(pair.a, &request);
	}
}

/* RU completes them in any order. */
static void expect_statuses(struct pair pair, int count, const enum ibv_wc_status *statuses)
{
	for (int number = 1; number <= count; number++) {
		struct ibv_wc wc = next_completion(pair.a->send_cq);
		CHECK(wc.wr_id == (uint64_t)number || pair.a->options.type == IBV_QPT_RU);
		CHECK_EQ(wc.status, statuses[wc.wr_id - 1]);
	}
}

#define EXPECT_STATUSES(pair, ...)                                       \
	do {                                                             \
		const enum ibv_wc_status statuses[] = { __VA_ARGS__ };   \
		expect_statuses(pair, COUNT(statuses), statuses);        \
	} while (0)

/* `numbers` has a bit for each send that arrives. */
static void expect_arrivals(struct pair pair, unsigned int numbers)
{
	while (numbers) {
		size_t number = EXPECT_OK(pair.b->recv_cq).byte_len - payload_offset(pair.b);
		CHECK(numbers & 1 << number);
		numbers &= ~(1 << number);
	}
	EXPECT_NOTHING(pair.b->recv_cq);
}

TEST(the_nth_request_ends_with_a_status)
{
	FOR_EACH(type, ALL_TYPES) {
		struct pair pair = warm_pair(*type);
		bool goes_on = *type == IBV_QPT_RU;
		CHECK_OK(ferrule_qp_fault_request(pair.a->qp, 3, IBV_WC_REM_ACCESS_ERR));
		post_sends(pair, 4);
		EXPECT_STATUSES(pair, IBV_WC_SUCCESS, IBV_WC_SUCCESS, IBV_WC_REM_ACCESS_ERR,
				goes_on ? IBV_WC_SUCCESS : IBV_WC_WR_FLUSH_ERR);
		expect_arrivals(pair, 1 << 1 | 1 << 2 | goes_on << 4);
		CHECK_STATE(pair.a, goes_on ? IBV_QPS_RTS : *type == IBV_QPT_RC ? IBV_QPS_ERR : IBV_QPS_SQE);
		CHECK_STATE(pair.b, IBV_QPS_RTS);
		CHECK(!is_readable(pair.a->context->async_fd, 0));
	}
	CHECK_EQ(counter(getpid(), "injected_request_failures"), COUNT(ALL_TYPES));
}

TEST(a_queue_pair_fails_at_its_nth_request)
{
	FOR_EACH(type, ALL_TYPES) {
		struct pair pair = warm_pair(*type);
		shell("ferrule fault qp %d %#x --request 2", getpid(), pair.a->qp->qp_num);
		post_recv(pair.a);
		transfer(pair, IBV_WR_SEND, 8);
		post_sends(pair, 2);
		CHECK(EXPECT_EVENT(pair.a->context, IBV_EVENT_QP_FATAL).element.qp == pair.a->qp);
		EXPECT_STATUSES(pair, IBV_WC_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR);
		EXPECT(pair.a->recv_cq, IBV_WC_WR_FLUSH_ERR);
		CHECK_STATE(pair.a, IBV_QPS_ERR);
		expect_arrivals(pair, 0);
	}
}

TEST(the_nth_request_is_lost_once)
{
	FOR_EACH(type, ALL_TYPES) {
		struct pair pair = warm_pair(*type);
		shell("ferrule fault qp %d %u --lose 2", getpid(), pair.a->qp->qp_num);
		post_sends(pair, 3);
		EXPECT_STATUSES(pair, IBV_WC_SUCCESS, IBV_WC_SUCCESS, IBV_WC_SUCCESS);
		expect_arrivals(pair, 1 << 1 | is_reliable(*type) << 2 | 1 << 3);
	}
	CHECK_EQ(counter(getpid(), "injected_drops"), COUNT(ALL_TYPES));
}

TEST(a_lost_request_of_any_kind_is_sent_again)
{
	const size_t lengths[] = { 0, 20 * KIB, 2 * MIB };
	int lost = 0;
	FOR_EACH(type, RELIABLE_TYPES) {
		struct options options = default_options(*type);
		options.buffer_size = 3 * MIB;
		struct pair pair = pair_open(&options);
		FOR_EACH(length, lengths)
			FOR_EACH(opcode, RDMA_OPCODES) {
				note("%s %s of %zu", type_name(*type), opcode_name(*opcode), *length);
				CHECK_OK(ferrule_qp_fault_request(pair.a->qp, 1, FERRULE_LOSE_REQUEST));
				transfer(pair, *opcode, *length);
				lost++;
			}
	}
	CHECK_EQ(counter(getpid(), "injected_drops"), lost);
	CHECK(counter(getpid(), "retransmits") >= lost);
}

TEST(requests_are_counted_as_they_are_posted)
{
	struct pair pair = warm_pair(IBV_QPT_RC);
	/* These two wait for a receive. */
	post_new(pair.a, IBV_WR_SEND, 1);
	CHECK_OK(ferrule_qp_fault_request(pair.a->qp, 3, IBV_WC_GENERAL_ERR));
	post_new(pair.a, IBV_WR_SEND, 1);

	/* The count goes on in the next connection. */
	CHECK_OK(set_state(pair.a->qp, IBV_QPS_RESET));
	struct endpoint *peer = endpoint_open(&pair.b->options);
	pair = pair_connect(pair.a, peer);
	post_sends(pair, 2);
	EXPECT_STATUSES(pair, IBV_WC_SUCCESS, IBV_WC_GENERAL_ERR);
}

TEST(faults_wait_for_queue_pairs_that_do_not_exist)
{
	struct pair old = warm_pair(IBV_QPT_RC);
	FOR_EACH(type, RELIABLE_TYPES) {
		shell("ferrule fault qp %d next --request 2 --status retry_exc_err", getpid());
		struct pair next = pair_of(*type);
		warm_pair(*type);
		post_sends(next, 2);
		EXPECT_STATUSES(next, IBV_WC_SUCCESS, IBV_WC_RETRY_EXC_ERR);
	}

	struct pair spared = warm_pair(IBV_QPT_RU);
	CHECK_OK(ferrule_fault_request(NULL, NULL, FERRULE_ALL_QPS, 1, IBV_WC_LOC_PROT_ERR));
	struct pair failing[] = { old, pair_of(IBV_QPT_UD), pair_of(IBV_QPT_RU) };
	FOR_EACH(pair, failing)
		COMPLETE_NEW(pair->a, IBV_WR_SEND, 1, IBV_WC_LOC_PROT_ERR);
	CHECK_OK(ferrule_fault_clear(NULL, NULL));
	transfer(spared, IBV_WR_SEND, 1);
	warm_pair(IBV_QPT_RC);
}

TEST(only_one_queue_pair_loses_its_packets)
{
	FOR_EACH(type, ALL_TYPES) {
		struct pair pair = warm_pair(*type), other = warm_pair(*type);
		CHECK_OK(ferrule_qp_fault_packets(pair.a->qp, "drop=100%"));
		post_sends(pair, 1);
		transfer(other, IBV_WR_SEND, 8);
		expect_arrivals(pair, 0);
		CHECK_OK(ferrule_qp_fault_packets(pair.a->qp, NULL));
		EXPECT_OK(pair.a->send_cq);
		expect_arrivals(pair, is_reliable(*type) << 1);
	}

	shell("ferrule fault packets %d --qp next --duplicate 1", getpid());
	struct pair doubled = pair_of(IBV_QPT_UD);
	warm_pair(IBV_QPT_UD);
	post_recv(doubled.b);
	post_sends(doubled, 1);
	EXPECT_OK(doubled.b->recv_cq);
	expect_arrivals(doubled, 1 << 1);
}

TEST(a_queue_pairs_faults_end_with_it)
{
	struct options options = ranked_options(IBV_QPT_RU, 1), peer = ranked_options(IBV_QPT_RU, 2);
	struct endpoint *first = endpoint_open(&options), *to = endpoint_open(&peer);
	CHECK_OK(ferrule_qp_fault_packets(first->qp, "drop=1"));
	endpoint_close(first);
	round_trip(pair_connect(endpoint_open(&options), to).a, 100, 1);
}

TEST(delayed_packets_leave_in_order_when_the_delay_ends)
{
	struct pair pair = warm_pair(IBV_QPT_UD);
	CHECK_OK(ferrule_fault_packets(NULL, NULL, FERRULE_ALL_QPS, "delay = 60s"));
	post_sends(pair, 3);
	EXPECT_NOTHING(pair.b->recv_cq);
	CHECK_OK(ferrule_fault_clear(NULL, NULL));
	post_recv(pair.b);
	post_new(pair.a, IBV_WR_SEND, 4);
	for (int number = 1; number <= 4; number++)
		CHECK_EQ(EXPECT_OK(pair.b->recv_cq).byte_len, GRH_SIZE + number);
}

TEST(clearing_brings_back_the_settings)
{
	use_setting("DROP", "1");
	struct pair pair = pair_of(IBV_QPT_UD);
	shell("ferrule fault packets %d", getpid());
	transfer(pair, IBV_WR_SEND, 1);
	shell("ferrule fault clear %d", getpid());
	post_sends(pair, 1);
	expect_arrivals(pair, 0);
}

/* A bit for each of 60 datagrams that survives. */
static uint64_t survivors(const char *faults)
{
	struct pair pair = warm_pair(IBV_QPT_UD);
	CHECK_OK(ferrule_fault_packets(NULL, NULL, FERRULE_ALL_QPS, faults));
	post_sends(pair, 60);
	for (int i = 0; i < 60; i++)
		EXPECT_OK(pair.a->send_cq);
	CHECK_OK(ferrule_fault_clear(NULL, NULL));
	post_recv(pair.b);
	post_new(pair.a, IBV_WR_SEND, 0);
	uint64_t numbers = 0;
	while (!(numbers & 1))
		numbers |= 1ull << (EXPECT_OK(pair.b->recv_cq).byte_len - GRH_SIZE);
	return numbers;
}

TEST(a_seed_repeats_the_faults)
{
	use_setting("SEED", "7");
	record_messages();
	uint64_t first = survivors("drop=50%");
	EXPECT_MESSAGE("injecting faults with --seed 7");
	CHECK(__builtin_popcountll(first) > 15 && __builtin_popcountll(first) < 45);
	CHECK_EQ(survivors("drop=50%, seed=7"), first);
	CHECK(survivors("drop=50% seed=8") != first);
}

static struct endpoint *large_endpoint(int type, int rank)
{
	struct options options = ranked_options(type, rank);
	options.buffer_size = 2 * MIB;
	options.attr.timeout = 19;
	return endpoint_open(&options);
}

static void be_a_target(int channel, int type)
{
	connect_over(channel, large_endpoint(type, 2));
	tell_done(channel);
	hear_done(channel);
}

static struct endpoint *connect_to_child(struct child *child, enum ibv_qp_type type)
{
	note("%s", type_name(type));
	*child = child_start(be_a_target, type);
	struct endpoint *from = connect_over(child->channel, large_endpoint(type, 1));
	hear_done(child->channel);
	for (int i = 0; i < 20; i++)
		round_trip(from, 8, i);
	return from;
}

static void leave(struct child child, struct endpoint *from)
{
	tell_done(child.channel);
	child_join(child);
	endpoint_close(from);
}

TEST(a_peers_answers_meet_its_new_faults)
{
	FOR_EACH(type, RELIABLE_TYPES) {
		struct child child;
		struct endpoint *from = connect_to_child(&child, *type);
		CHECK_OK(ferrule_fault_packets(pid_text(child.pid), NULL, FERRULE_ALL_QPS, "drop=1"));
		post_new(from, IBV_WR_RDMA_WRITE, 8);
		EXPECT_NOTHING(from->send_cq);
		CHECK_OK(ferrule_fault_clear(pid_text(child.pid), NULL));
		EXPECT_OK(from->send_cq);

		/* Where there were descriptors, they come back. */
		int64_t descriptors = counter(child.pid, "shm_rx_descriptors");
		if (descriptors > 0)
			CHECK_SOON((round_trip(from, 8, 1), counter(child.pid, "shm_rx_descriptors") > descriptors), true);
		leave(child, from);
	}
}

static void stream(void *from)
{
	static const size_t lengths[] = { 8, 40 * KIB, 8, MIB + 100 * KIB, 8 };
	static uint32_t seed;
	seed++;
	round_trip(from, lengths[seed % COUNT(lengths)], seed);
}

TEST(faults_come_and_go_in_the_middle_of_messages)
{
	const char *faults = "drop=0.5% duplicate=2% reorder=2% corrupt=0.5% ecn=2% delay=0-50us";
	unsigned int seed = choose_seed();
	use_setting("LOG", "off");
	FOR_EACH(type, RELIABLE_TYPES) {
		struct child child;
		struct endpoint *from = connect_to_child(&child, *type);
		struct repeater *streamer = repeat(stream, from);
		for (int round = 0; round < 40; round++) {
			const char *end = rand_r(&seed) % 2 ? pid_text(child.pid) : NULL;
			char list[128];
			snprintf(list, sizeof(list), "%s seed=%d", round % 2 ? "" : faults, rand_r(&seed));
			CHECK_OK(ferrule_fault_packets(end, NULL, FERRULE_ALL_QPS, list));
			if (round % 4 == 0)
				await_step(streamer);
			usleep(rand_r(&seed) % 500);
		}
		stop_repeating(streamer);
		leave(child, from);
	}
}

static void send_unreliably(void *argument)
{
	struct pair *pair = argument;
	transfer(*pair, IBV_WR_SEND, 8);
	transfer(*pair, IBV_WR_SEND, pair->a->options.type == IBV_QPT_UC ? 200 * KIB : KIB);
}

TEST(a_delay_that_comes_and_goes_loses_no_unreliable_message)
{
	const enum ibv_qp_type types[] = { IBV_QPT_UC, IBV_QPT_UD };
	unsigned int seed = choose_seed();
	use_setting("LOG", "off");
	FOR_EACH(type, types) {
		struct options options = default_options(*type);
		options.buffer_size = MIB;
		struct pair pair = pair_open(&options);
		struct repeater *sender = repeat(send_unreliably, &pair);
		for (int round = 0; round < 40; round++) {
			const char *faults = round % 2 ? NULL : "delay=0-200us";
			CHECK_OK(ferrule_fault_packets(NULL, NULL, FERRULE_ALL_QPS, faults));
			if (round % 8 == 0)
				await_step(sender);
			usleep(rand_r(&seed) % 500);
		}
		stop_repeating(sender);
	}
	CHECK(counter(getpid(), "injected_delays") > 0);
}

TEST(ports_and_queue_pairs_fail_by_call)
{
	struct pair pair = warm_pair(IBV_QPT_RC), other = warm_pair(IBV_QPT_RU);
	int (*port_down)(const char *, const char *);
	*(void **)&port_down = MUST(dlsym(RTLD_DEFAULT, "ferrule_fault_port_down"));
	CHECK_OK(port_down(NULL, "ferrule0"));
	EXPECT_EVENT(pair.a->context, IBV_EVENT_PORT_ERR);
	CHECK_OK(ferrule_fault_port_up(pid_text(getpid()), NULL));
	EXPECT_EVENT(pair.a->context, IBV_EVENT_PORT_ACTIVE);

	CHECK_OK(ferrule_qp_fault(pair.a->qp));
	EXPECT_EVENT(pair.a->context, IBV_EVENT_QP_FATAL);
	CHECK_OK(ferrule_fault_qp(NULL, NULL, other.a->qp->qp_num));
	CHECK_STATE(other.a, IBV_QPS_ERR);
	CHECK_STATE(pair.b, IBV_QPS_RTS);
	CHECK_OK(ferrule_fault_qp(NULL, NULL, FERRULE_ALL_QPS));
	CHECK_STATE(pair.b, IBV_QPS_ERR);
	CHECK_STATE(other.b, IBV_QPS_ERR);
}

TEST(an_xrc_receive_qp_can_only_be_failed)
{
	use_setting("LOG", "off");
	struct pair pair = warm_pair(IBV_QPT_XRC_SEND);
	struct ibv_qp *qp = pair.b->recv_qp;
	shell("ferrule stats %d | grep -q '%#08x *XRC_RECV *RTR'", getpid(), qp->qp_num);
	CHECK_EQ(counter(getpid(), "rx_messages"), 20);
	CHECK_EQ(ferrule_qp_fault_packets(qp, "drop=1"), EINVAL);
	CHECK_OK(ferrule_qp_fault(qp));
	EXPECT_EVENT(pair.b->context, IBV_EVENT_COMM_EST);
	CHECK(EXPECT_EVENT(pair.b->context, IBV_EVENT_QP_FATAL).element.qp == qp);
	CHECK_EQ(query_qp(qp).qp_state, IBV_QPS_ERR);
	CHECK_EQ(ferrule_qp_fault(qp), EINVAL);
}

#define CHECK_FAULT_REFUSED(call, error, message) \
	do {                                      \
		CHECK_EQ(call, error);            \
		CHECK_EQ(errno, error);           \
		EXPECT_MESSAGE("%s", message);    \
	} while (0)

TEST(bad_calls_are_explained_and_do_nothing)
{
	use_setting("CLUSTER", "/nonexistent");
	record_messages();
	CHECK_FAULT_REFUSED(ferrule_fault_clear(NULL, NULL), ENODEV, "no device open");
	struct pair pair = warm_pair(IBV_QPT_RC);
	struct ibv_qp *qp = pair.a->qp;
	CHECK_FAULT_REFUSED(ferrule_qp_fault(NULL), EINVAL, "ferrule_qp_fault: the QP is NULL");
	CHECK_FAULT_REFUSED(ferrule_qp_fault_packets(qp, "drop=1 ecn=5"), EINVAL, "ecn*cannot be '5'");
	CHECK_FAULT_REFUSED(ferrule_qp_fault_packets(qp, "link=udp"), EINVAL, "accepted: drop");
	CHECK_FAULT_REFUSED(ferrule_qp_fault_packets(qp, "drop"), EINVAL, "NAME=VALUE");
	CHECK_FAULT_REFUSED(ferrule_qp_fault_request(qp, 0, FERRULE_FAIL_QP), EINVAL, "from 1");
	CHECK_FAULT_REFUSED(ferrule_qp_fault_request(qp, 1, IBV_WC_SUCCESS), EINVAL, "GENERAL_ERR");
	CHECK_FAULT_REFUSED(ferrule_fault_qp(NULL, NULL, -3), EINVAL, "-3 is no QP");
	CHECK_FAULT_REFUSED(ferrule_fault_qp(NULL, NULL, FERRULE_NEXT_QP), EINVAL, "the next QP");
	CHECK_FAULT_REFUSED(ferrule_fault_qp(pid_text(getpid()), NULL, 2), ENOENT, "has no QP 0x2");
	CHECK_FAULT_REFUSED(ferrule_fault_port_down(NULL, "other"), ENODEV, "not other");
	CHECK_FAULT_REFUSED(ferrule_fault_port_down(pid_text(getppid()), NULL), ESRCH, "no Ferrule device");
	CHECK_FAULT_REFUSED(ferrule_fault_port_down("host1", NULL), ENOENT, "no cluster");
	CHECK_FAULT_REFUSED(ferrule_fault_partition("0", "1", 2), EINVAL, "flags");
	CHECK_FAULT_REFUSED(ferrule_fault_heal("0", NULL), EINVAL, "b is NULL");
	CHECK_FAULT_REFUSED(ferrule_fault_kill(NULL), EINVAL, "host is NULL");
	transfer(pair, IBV_WR_SEND, 8);
	EXPECT_NO_MESSAGE();
}
