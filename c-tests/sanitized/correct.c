/* Correct programs, of which a sanitizer must report nothing. So they free what they make. */
#include <stdlib.h>
#include <string.h>

#include "../cm/ids.h"
#include "../support/stress.h"

static pthread_t start_thread(void *(*body)(void *), void *argument)
{
	pthread_t thread;
	CHECK_OK(pthread_create(&thread, NULL, body, argument));
	return thread;
}

TEST(the_devices_thread_delivers)
{
	FOR_EACH(type, ALL_TYPES) {
		struct options options = default_options(*type);
		options.use_channel = true;
		struct pair pair = pair_open(&options);
		for (int round = 0; round < 5; round++) {
			fill_pattern(pair.a->buffer.data, 1000, round);
			fill_blank(pair.b->buffer.data, 2000);
			post_recv(pair.b);
			CHECK_OK(ibv_req_notify_cq(pair.b->recv_cq, 0));
			post_new(pair.a, IBV_WR_SEND, 1000);

			struct ibv_cq *cq;
			void *context;
			CHECK_OK(ibv_get_cq_event(pair.b->channel, &cq, &context));
			ibv_ack_cq_events(cq, 1);
			EXPECT_OK(pair.b->recv_cq);
			EXPECT_OK(pair.a->send_cq);
			CHECK_PATTERN(pair.b->buffer.data + payload_offset(pair.b), 1000, round);
		}
		pair_close(pair);
	}
}

enum { MESSAGES = 16 };

/* Nothing but the completions orders these threads with the one that posts. */
static int sent_before[MESSAGES];

static uint64_t new_context(int number)
{
	int *context = MUST(malloc(sizeof(*context)));
	*context = number;
	return (uintptr_t)context;
}

static void take_context(struct ibv_cq *cq, bool is_extended, int number)
{
	int *context;
	if (is_extended) {
		struct ibv_cq_ex *extended = start_poll(cq);
		context = (int *)extended->wr_id;
		ibv_end_poll(extended);
	} else {
		context = (int *)EXPECT_OK(cq).wr_id;
	}
	CHECK_EQ(*context, number);
	free(context);
}

static void *reap_sends(void *argument)
{
	struct endpoint *endpoint = argument;
	for (int i = 0; i < MESSAGES; i++)
		take_context(endpoint->send_cq, endpoint->options.wc_flags, i);
	return NULL;
}

static void *reap_receives(void *argument)
{
	struct endpoint *endpoint = argument;
	for (int i = 0; i < MESSAGES; i++) {
		take_context(endpoint->recv_cq, endpoint->options.wc_flags, i);
		CHECK_EQ(sent_before[i], i + 1);
	}
	return NULL;
}

/* Relaxed, so that it orders nothing for the sanitizer. */
static atomic_bool has_receives;

static void *post_receives(void *argument)
{
	struct endpoint *endpoint = argument;
	for (int i = 0; i < MESSAGES; i++)
		post_recv_at(endpoint, new_context(i), i * KIB, KIB);
	atomic_store_explicit(&has_receives, true, memory_order_relaxed);
	return NULL;
}

static void post_here_and_poll_there(struct options options)
{
	struct pair pair = pair_open(&options);
	has_receives = false;
	pthread_t threads[] = { start_thread(reap_sends, pair.a),
				start_thread(reap_receives, pair.b),
				start_thread(post_receives, pair.b) };
	CHECK_SOON(atomic_load_explicit(&has_receives, memory_order_relaxed), true);
	for (int i = 0; i < MESSAGES; i++) {
		struct request request = request_new(pair.a, IBV_WR_SEND, 500);
		request.wr_id = new_context(i);
		sent_before[i] = i + 1;
		post(pair.a, &request);
	}
	FOR_EACH(thread, threads)
		CHECK_OK(pthread_join(*thread, NULL));
	pair_close(pair);
}

TEST(one_thread_posts_and_another_polls)
{
	FOR_EACH(type, ALL_TYPES) {
		struct options options = default_options(*type);
		post_here_and_poll_there(options);
		options.api = BUILDERS;
		options.wc_flags = IBV_WC_EX_WITH_BYTE_LEN;
		options.use_srq = *type == IBV_QPT_RC;
		post_here_and_poll_there(options);
	}
}

static void *exchange_and_end(void *pair)
{
	uint8_t on_the_stack[100];
	struct ibv_pd *pd = ((struct pair *)pair)->a->pd;
	CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_mr(pd, on_the_stack, sizeof(on_the_stack), 0))));
	exchange(*(struct pair *)pair, 1);
	return NULL;
}

TEST(threads_have_their_own_queue_pairs)
{
	struct pair pairs[4];
	pthread_t threads[COUNT(pairs)];
	for (size_t i = 0; i < COUNT(pairs); i++) {
		pairs[i] = pair_for_exchange(IBV_QPT_RC);
		threads[i] = start_thread(exchange_and_end, &pairs[i]);
	}
	for (size_t i = 0; i < COUNT(pairs); i++) {
		CHECK_OK(pthread_join(threads[i], NULL));
		pair_close(pairs[i]);
	}
}

enum { LONG_MESSAGE = 2 * MIB };

static struct endpoint *connect_long(int channel, enum ibv_qp_type type, int rank)
{
	struct options options = ranked_options(type, rank);
	options.buffer_size = LONG_MESSAGE;
	return connect_over(channel, endpoint_open(&options));
}

static void be_a_target(int channel, int type)
{
	struct endpoint *self = connect_long(channel, type, 1);
	hear_done(channel);
	CHECK_PATTERN(self->buffer.data, LONG_MESSAGE, 2);
	endpoint_close(self);
}

/* The second child is forked while the device is open. */
TEST(one_sided_between_processes)
{
	struct ibv_context *context = NULL;
	FOR_EACH(type, RELIABLE_TYPES) {
		struct child target = child_start(be_a_target, *type);
		struct endpoint *self = connect_long(target.channel, *type, 2);
		round_trip(self, 5000, 1);
		round_trip(self, LONG_MESSAGE, 2);
		tell_done(target.channel);
		child_join(target);
		context = context ? context : device_open(0);
		endpoint_close(self);
	}
	CHECK_OK(ibv_close_device(context));
}

static void destroy_id(struct rdma_cm_id *id, bool has_own_channel)
{
	struct rdma_event_channel *channel = id->channel;
	rdma_destroy_ep(id);
	if (has_own_channel)
		rdma_destroy_event_channel(channel);
}

static void *accept_one(void *listener)
{
	return accept_next(listener);
}

TEST(a_thread_waits_for_connections)
{
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, our_address(), 0);
	int port = port_of(listener);
	pthread_t thread = start_thread(accept_one, listener);
	struct rdma_cm_id *client = connect_to(our_address(), port);
	void *server;
	CHECK_OK(pthread_join(thread, &server));
	check_message(client, server);
	CHECK_OK(rdma_disconnect(client));
	AWAIT(listener, DISCONNECTED);
	destroy_id(client, true);
	destroy_id(server, false);
	destroy_id(listener, true);
}

static void open_and_transfer(int channel, int unused)
{
	(void)channel, (void)unused;
	struct pair pair = pair_of(IBV_QPT_RC);
	transfer(pair, IBV_WR_SEND, 100);
	pair_close(pair);
}

/* The program has one thread, so it is up to the device that no lock is held at the fork. */
TEST(a_fork_while_the_devices_thread_starts)
{
	for (int round = 0; round < 10; round++) {
		struct ibv_context *context = device_open(0);
		child_join(child_start(open_and_transfer, 0));
		CHECK_OK(ibv_close_device(context));
	}
}
